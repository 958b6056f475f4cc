#include "kernels/kernels.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "kernels/device.h"
#include "optim/settings.h"

namespace aliquot {
namespace {

// Not a multiple of any vector or tile.
constexpr int64_t kSize = 1000 + 37;

std::vector<float> normal(unsigned seed, int64_t size = kSize) {
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution;
  std::vector<float> values(size);
  for (float& value : values) value = distribution(random);
  return values;
}

/// Numbers with memory of their own.
struct Stored {
  Stored(const Kernels& kernels, Format format, bool wide, std::vector<float> values)
      : format(format),
        wide(wide && is_half(format)),
        stored(values.size()),
        low_bits(values.size()) {
    const Term term{{Format::kF32, values.data()}};
    kernels.sum(numbers(), &term, 1, std::ssize(values));
  }

  Elements numbers() { return {format, stored.data(), wide ? low_bits.data() : nullptr}; }

  std::vector<float> read(const Kernels& kernels, bool with_rest = true) {
    std::vector<float> values(stored.size());
    const Term term{with_rest ? numbers() : Elements{format, stored.data()}};
    kernels.sum({Format::kF32, values.data()}, &term, 1, std::ssize(values));
    return values;
  }

  Format format;
  bool wide;
  std::vector<float> stored;
  std::vector<float> low_bits;
};

class EachKernel : public testing::TestWithParam<const Kernels*> {};
INSTANTIATE_TEST_SUITE_P(Kernels, EachKernel, testing::ValuesIn(supported_kernels()),
                         [](const auto& info) { return info.param->name; });

TEST_P(EachKernel, AWideNumberKeepsEveryBitAndRoundsToTheNearest) {
  std::vector<float> values{0.0F, -0.0F, 1e-45F, -1e-45F, 3.4e38F, INFINITY, 1.00390625F, 65519.F};
  std::mt19937 random(2);
  while (values.size() < 100'000) {
    const auto value = std::bit_cast<float>(static_cast<uint32_t>(random()));
    if (!std::isnan(value)) values.push_back(value);
  }
  for (const Format format : {Format::kBf16, Format::kF16}) {
    Stored wide(*GetParam(), format, true, values);
    const auto exact = wide.read(*GetParam());
    const auto rounded = wide.read(*GetParam(), false);
    const auto to_even = Stored(*GetParam(), format, false, values).read(*GetParam());
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_EQ(std::bit_cast<uint32_t>(exact[i]), std::bit_cast<uint32_t>(values[i]));
      if (rounded[i] == to_even[i]) continue;
      ASSERT_EQ(std::abs(rounded[i] - values[i]), std::abs(to_even[i] - values[i])) << values[i];
    }
  }
}

TEST_P(EachKernel, NanStaysNanAndARawZeroStaysZero) {
  for (const Format format : {Format::kBf16, Format::kF16}) {
    for (const bool wide : {false, true}) {
      Stored nan(*GetParam(), format, wide, {std::bit_cast<float>(0x7fffffffU)});
      EXPECT_TRUE(std::isnan(nan.read(*GetParam())[0]));
      EXPECT_TRUE(std::isnan(nan.read(*GetParam(), false)[0]));
    }
    Stored zeroed(*GetParam(), format, true, {0.99999F});
    zeroed.stored[0] = 0;
    EXPECT_EQ(zeroed.read(*GetParam())[0], 0);
  }
}

TEST(Formats, HalfPrecisionFollowsItsDefinition) {
  for (uint32_t half = 0; half < 0x7c00; ++half) {
    const int exponent = static_cast<int>(half >> 10);
    const double value =
        std::ldexp((half & 1023) + (exponent > 0 ? 1024 : 0), std::max(exponent, 1) - 25);
    ASSERT_EQ(formats::from_half(half), value);
    ASSERT_EQ(formats::from_half(half | 0x8000), -value);
    const auto middle = static_cast<float>(value + std::ldexp(1, std::max(exponent, 1) - 26));
    ASSERT_EQ(formats::to_half(std::nextafter(middle, 0.0F)), half);
    ASSERT_EQ(formats::to_half(middle), half + half % 2);
    ASSERT_EQ(formats::to_half(std::nextafter(middle, INFINITY)), half + 1);
  }
}

TEST_P(EachKernel, SumsInOrderInPlaceAndGivesTheSquares) {
  std::vector<float> total = normal(3);
  std::vector<float> other = normal(4);
  const std::vector<float> before = total;
  const std::array<Term, 2> terms{
      {{{Format::kF32, total.data()}, 0.5F}, {{Format::kF32, other.data()}, 1e30F}}};
  const double squares = GetParam()->sum({Format::kF32, total.data()}, terms.data(), 2, kSize);
  double expected = 0;
  for (int64_t i = 0; i < kSize; ++i) {
    ASSERT_FLOAT_EQ(total[i], before[i] * 0.5F + other[i] * 1e30F);
    expected += double{total[i]} * total[i];
  }
  EXPECT_NEAR(squares / expected, 1, 1e-12);
}

/// Three steps; gives the weights.
std::vector<float> train(const Kernels& kernels, const ParameterGroup& group, Format format,
                         bool wide, bool in_bytes = false) {
  Stored weights(kernels, format, true, normal(5));
  std::array<std::vector<float>, 3> moments;
  moments.fill(std::vector<float>(kSize));
  for (int step = 1; step <= 3; ++step) {
    Stored gradients(kernels, format, wide, normal(10 + step));
    Update update = group.update(step);
    update.gradient_factor *= 0.5F;
    update.seed = step;
    if (in_bytes) update.rule = Rule::kByteAdam;
    const Moments pointers{moments[0].data(), moments[1].data(), moments[2].data()};
    const Squares squares =
        kernels.update(update, weights.numbers(), gradients.numbers(), pointers, kSize);
    if (update.rule != Rule::kLambMeasure) continue;
    update.rule = Rule::kLambApply;
    update.rate *= static_cast<float>(std::sqrt(squares.weight / squares.direction));
    kernels.update(update, weights.numbers(), gradients.numbers(), pointers, kSize);
  }
  return weights.read(kernels);
}

ParameterGroup adamw() {
  return {.algorithm = Algorithm::kAdam,
          .lr = 0.1,
          .weight_decay = 0.2,
          .decoupled_weight_decay = true,
          .beta1 = 0.9,
          .beta2 = 0.99,
          .eps = 1e-3};
}

TEST_P(EachKernel, AdamWFollowsItsDefinitionInEveryFormat) {
  for (const Format format : {Format::kF32, Format::kBf16, Format::kF16}) {
    const std::vector<float> got = train(*GetParam(), adamw(), format, true);
    const std::array gradients{normal(11), normal(12), normal(13)};
    const std::vector<float> start = normal(5);
    for (int64_t i = 0; i < kSize; ++i) {
      double weight = start[i];
      double mean = 0;
      double square = 0;
      for (int step = 1; step <= 3; ++step) {
        const double gradient = 0.5 * gradients.at(step - 1)[i];
        mean = 0.9 * mean + 0.1 * gradient;
        square = 0.99 * square + 0.01 * gradient * gradient;
        weight = weight * 0.98 - 0.1 * mean / (1 - std::pow(0.9, step)) /
                                     (std::sqrt(square / (1 - std::pow(0.99, step))) + 1e-3);
      }
      ASSERT_NEAR(got[i], weight, 1e-6);
    }
  }
}

TEST_P(EachKernel, GivesThePortableKernelsBits) {
  std::vector<ParameterGroup> groups{
      {.lr = 0.1}, {.lr = 0.1, .momentum = 0.9, .nesterov = true}, adamw(), adamw(), adamw()};
  groups[3].amsgrad = true;
  groups[4].algorithm = Algorithm::kLamb;
  for (const ParameterGroup& group : groups) {
    for (const Format format : {Format::kF32, Format::kBf16, Format::kF16}) {
      for (const bool wide : {false, true}) {
        const auto got = train(*GetParam(), group, format, wide);
        EXPECT_EQ(got, train(*supported_kernels().back(), group, format, wide));
        EXPECT_NE(got, normal(5));
      }
    }
  }
  EXPECT_EQ(train(*GetParam(), adamw(), Format::kBf16, false, true),
            train(*supported_kernels().back(), adamw(), Format::kBf16, false, true));
}

/// What a GPU's threads do, one after another.
constexpr int64_t kStripes = 96;
const Kernels kAsOnADevice{
    "device",
    [](Elements out, const Term* terms, int count, int64_t size) {
      LaunchList<Term> list{count};
      std::copy_n(terms, count, list.items.begin());
      double squares = 0;
      for (int64_t i = 0; i < kStripes; ++i) {
        sum_stripe(out, list, size, {i, kStripes});
        squares += norm_stripe({out, size}, {i, kStripes});
      }
      return squares;
    },
    [](const Update& update, Elements weights, Elements gradients, Moments moments, int64_t size) {
      for (int64_t i = 0; i < kStripes; ++i) {
        update_stripe({update, weights, gradients, moments, size}, nullptr, {i, kStripes});
      }
      return Squares();
    }};

TEST(DeviceKernels, GiveTheCpusBits) {
  std::vector<ParameterGroup> groups{{.lr = 0.1}, {.lr = 0.1, .momentum = 0.9}, adamw(), adamw()};
  groups[3].amsgrad = true;
  const Kernels& cpu = *supported_kernels().front();
  for (const Format format : {Format::kF32, Format::kBf16, Format::kF16}) {
    for (const bool wide : {false, true}) {
      for (const ParameterGroup& group : groups) {
        EXPECT_EQ(train(kAsOnADevice, group, format, wide), train(cpu, group, format, wide));
      }
      EXPECT_EQ(train(kAsOnADevice, adamw(), format, wide, true),
                train(cpu, adamw(), format, wide, true));
      Stored numbers(cpu, format, wide, normal(1));
      const Term term{numbers.numbers()};
      EXPECT_NEAR(kAsOnADevice.sum(term.values, &term, 1, kSize),
                  cpu.sum(term.values, &term, 1, kSize), 1e-9);
    }
  }
}

TEST(DeviceKernels, ClipByTheirFactorAndSkipAtNan) {
  for (const auto& [factor, expected] : {std::pair(0.25, 2.5F), std::pair(std::nan(""), 3.0F)}) {
    float weight = 3;
    float gradient = 2;
    update_stripe({{.rate = 1}, {Format::kF32, &weight}, {Format::kF32, &gradient}, {}, 1}, &factor,
                  {});
    EXPECT_EQ(weight, expected);
  }
}

template <class Byte>
float through(float value, uint32_t chance) {
  uint8_t code = 0;
  Byte{&code}.store(0, value, chance);
  return Byte{&code}.load(0);
}

template <class Byte>
double mean_through(float value) {
  constexpr int kChances = 1024;
  double total = 0;
  for (uint32_t i = 0; i < kChances; ++i) total += through<Byte>(value, i << 11 | 1U << 10);
  return total / kChances;
}

TEST(ByteMoments, KeepEveryCodeAndAreRightOnAverage) {
  using formats::FirstByte;
  using formats::SecondByte;
  for (int each = 0; each < 256; ++each) {
    auto code = static_cast<uint8_t>(each);
    for (const uint32_t chance : {0U, formats::kEvenChance, 2 * formats::kEvenChance - 1}) {
      EXPECT_EQ(through<FirstByte>(FirstByte{&code}.load(0), chance), FirstByte{&code}.load(0));
      EXPECT_EQ(through<SecondByte>(SecondByte{&code}.load(0), chance), SecondByte{&code}.load(0));
    }
  }
  for (const float value : {1e-9F, -5e-9F, 3e-6F, -0.011F, 1.3F, 11.0F}) {
    EXPECT_NEAR(mean_through<FirstByte>(value) / value, 1, 3e-3);
  }
  for (const float value : {2e-17F, 1e-10F, 0.9F, 150.0F}) {
    EXPECT_NEAR(mean_through<SecondByte>(value) / value, 1, 1e-3);
  }
  EXPECT_EQ(through<FirstByte>(-INFINITY, 0), -formats::kLargestByteMoment);
  EXPECT_EQ(through<SecondByte>(1e30F, 0), 192);
  EXPECT_EQ(through<SecondByte>(1e-30F, 0), 0x1p-56F);
}

}  // namespace
}  // namespace aliquot
