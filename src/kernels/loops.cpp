// The kernels' loops. This file is compiled once per instruction set, with ALIQUOT_ISA naming it,
// and the compiler vectorises it. Fused multiply-add is off, so all give the same bits.
#include "kernels/formats.h"
#include "kernels/kernels.h"

#define ALIQUOT_QUOTE_(name) #name
#define ALIQUOT_QUOTE(name) ALIQUOT_QUOTE_(name)

namespace aliquot::ALIQUOT_ISA {
namespace {

constexpr int64_t kTile = 256;
constexpr int64_t kLanes = 32;

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members would be shared between builds.

/// A sum of squares whose order does not depend on the width of the vectors.
class SquareSum {
 public:
  ALIQUOT_INLINE void add(float* tile, int64_t size) {
    for (int64_t i = size; i % kLanes != 0; ++i) tile[i] = 0;
    for (int64_t base = 0; base < size; base += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const double value = tile[base + lane];
        lanes_[lane] += value * value;
      }
    }
  }

  ALIQUOT_INLINE double total() const {
    double sum = 0;
    for (const double lane : lanes_) sum += lane;
    return sum;
  }

 private:
  double lanes_[kLanes] = {};
};

double sum(Numbers out, const Term* terms, int count, int64_t size) {
  SquareSum squares;
  alignas(64) float tile[kTile];
  for (int64_t base = 0; base < size; base += kTile) {
    const int64_t length = size - base < kTile ? size - base : kTile;
    for (float& value : tile) value = -0.0F;
    for (int term = 0; term < count; ++term) {
      const float factor = terms[term].factor;
      formats::with_view(terms[term].numbers, [&](auto view) {
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) tile[i] += view.load(base + i) * factor;
      });
    }
    formats::with_view(out, [&](auto view) {
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) {
        view.store(base + i, tile[i]);
        tile[i] = view.load(base + i);
      }
    });
    squares.add(tile, length);
  }
  return squares.total();
}

template <Rule kRule, class Weights, class Gradients>
Squares update_range(const Update u, const Weights weights, const Gradients gradients,
                     const Moments moments, const int64_t size) {
  constexpr int kMoments = moment_count(kRule);
  constexpr int kStored = kRule == Rule::kLambApply ? 0 : kMoments;
  SquareSum weight_squares;
  SquareSum direction_squares;
  alignas(64) float weight_tile[kTile];
  alignas(64) float direction_tile[kTile];
  for (int64_t base = 0; base < size; base += kTile) {
    const int64_t length = size - base < kTile ? size - base : kTile;
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) {
      const int64_t at = base + i;
      const float weight = weights.load(at);
      float first = kMoments > 0 ? moments.first[at] : 0;
      float second = kMoments > 1 ? moments.second[at] : 0;
      float largest = kMoments > 2 ? moments.largest[at] : 0;
      const float direction = advance<kRule>(u, weight, gradients.load(at), first, second, largest);
      if constexpr (kStored > 0) moments.first[at] = first;
      if constexpr (kStored > 1) moments.second[at] = second;
      if constexpr (kStored > 2) moments.largest[at] = largest;
      if constexpr (kRule == Rule::kLambMeasure) {
        weight_tile[i] = weight;
        direction_tile[i] = direction;
      } else {
        weights.store(at, descend(u, weight, direction));
      }
    }
    if constexpr (kRule == Rule::kLambMeasure) {
      weight_squares.add(weight_tile, length);
      direction_squares.add(direction_tile, length);
    }
  }
  return {weight_squares.total(), direction_squares.total()};
}

// NOLINTEND(modernize-avoid-c-arrays)

template <Format kFormat, class Weights>
Squares update_format(const Update& u, Weights weights, Numbers gradients, Moments moments,
                      int64_t size) {
  return formats::with_width<kFormat>(gradients, [&](auto view) {
    return with_rule(
        u.rule, [&]<Rule kRule>() { return update_range<kRule>(u, weights, view, moments, size); });
  });
}

Squares update(const Update& u, Numbers weights, Numbers gradients, Moments moments, int64_t size) {
  auto* halves = static_cast<uint16_t*>(weights.narrow);
  if (weights.format == Format::kBf16) {
    const formats::WideBf16 view{halves, static_cast<int16_t*>(weights.rest)};
    return update_format<Format::kBf16>(u, view, gradients, moments, size);
  }
  if (weights.format == Format::kF16) {
    const formats::WideF16 view{halves, static_cast<float*>(weights.rest)};
    return update_format<Format::kF16>(u, view, gradients, moments, size);
  }
  const formats::F32 view{static_cast<float*>(weights.narrow)};
  return update_format<Format::kF32>(u, view, gradients, moments, size);
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{ALIQUOT_QUOTE(ALIQUOT_ISA), sum, update};

}  // namespace aliquot::ALIQUOT_ISA
