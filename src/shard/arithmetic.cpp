#include "shard/arithmetic.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <c10/core/DeviceGuard.h>

#include <limits>
#include <numeric>

#include "base/transformed.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

// `load` and `store` follow kernels/formats.h, bit for bit.
at::Tensor load(const Values& values) {
  at::Tensor rounded = values.stored.to(exact_type(values.stored.scalar_type()));
  if (!values.low_bits.defined()) return rounded;
  if (values.stored.scalar_type() == at::kHalf) {
    return at::where(values.low_bits.to(at::kHalf) == values.stored, values.low_bits, rounded);
  }
  const at::Tensor exact = (rounded.view(at::kInt) + values.low_bits).view(at::kFloat);
  return at::where(exact.signbit() == rounded.signbit(), exact, rounded);
}

void store(const Values& out, const at::Tensor& value) {
  if (!out.low_bits.defined() || out.stored.scalar_type() == at::kHalf) {
    out.stored.copy_(value);
    if (out.low_bits.defined()) out.low_bits.copy_(value);
    return;
  }
  const at::Tensor bits =
      value.masked_fill(value.isnan(), std::numeric_limits<float>::quiet_NaN()).view(at::kInt);
  out.stored.view(at::kShort).copy_((bits + 0x8000).bitwise_right_shift(16));
  out.low_bits.copy_(bits.bitwise_left_shift(16).bitwise_right_shift(16));
}

at::Tensor squares_with_aten(const Addend& addend) {
  const at::Tensor values = load(addend.values);
  const auto type = values.is_complex() ? at::kComplexDouble : at::kDouble;
  return at::linalg_vector_norm(values, 2, std::nullopt, false, type).square() *
         (addend.factor * addend.factor);
}

void sum_on_device(const DeviceKernels& kernels, const Values& out,
                   const std::vector<Addend>& addends) {
  LaunchList<Term> terms;
  for (const Addend& addend : addends) {
    terms.items.at(terms.count++) = {elements_at(addend.values, 0),
                                     static_cast<float>(addend.factor)};
  }
  const c10::DeviceGuard guard(out.stored.device());
  kernels.sum(current_queue(out.stored.device()), elements_at(out, 0), terms, out.stored.numel());
}

}  // namespace

at::Tensor part(const at::Tensor& flat, Range range) {
  if (range.size() == flat.numel()) return flat;
  const int64_t begin = range.empty() ? 0 : range.begin;
  // A moment that is being cleared is one zero, expanded.
  if (!flat.is_contiguous()) return flat.narrow(0, begin, range.size());
  return flat_view(flat, begin, range.size());
}

Values Values::part(Range range) const {
  return {aliquot::part(stored, range),
          low_bits.defined() ? aliquot::part(low_bits, range) : low_bits};
}

at::ScalarType dtype_of(Format format) {
  if (format == Format::kF32) return at::kFloat;
  return format == Format::kBf16 ? at::kBFloat16 : at::kHalf;
}

Format format_of(at::ScalarType type) {
  if (type == at::kFloat) return Format::kF32;
  if (type == at::kBFloat16) return Format::kBf16;
  return type == at::kHalf ? Format::kF16 : Format::kOther;
}

at::ScalarType low_bits_type(Format format) {
  return format == Format::kBf16 ? at::kShort : at::kFloat;
}

at::ScalarType exact_type(at::ScalarType type) {
  return is_half(format_of(type)) ? at::kFloat : type;
}

const Kernels* kernels_for(const at::Tensor& tensor) {
  const bool known = tensor.is_cpu() && format_of(tensor.scalar_type()) != Format::kOther;
  return known ? chosen_kernels() : nullptr;
}

const DeviceKernels* device_kernels_for(const at::Tensor& tensor) {
  const bool known = format_of(tensor.scalar_type()) != Format::kOther;
  return known ? device_kernels(tensor.device()) : nullptr;
}

Elements elements_at(const Values& values, int64_t offset) {
  const auto address = [&](const at::Tensor& tensor) -> void* {
    if (!tensor.defined()) return nullptr;
    return static_cast<std::byte*>(tensor.data_ptr()) + offset * tensor.element_size();
  };
  return {format_of(values.stored.scalar_type()), address(values.stored), address(values.low_bits)};
}

std::optional<double> sum(const Values& out, const std::vector<Addend>& addends) {
  const int64_t size = out.stored.numel();
  if (size == 0) return 0.0;
  if (const DeviceKernels* kernels = device_kernels_for(out.stored);
      kernels != nullptr && addends.size() <= LaunchList<Term>::kMost) {
    sum_on_device(*kernels, out, addends);
    return std::nullopt;
  }
  const Kernels* kernels = kernels_for(out.stored);
  if (kernels == nullptr) {
    at::Tensor total = out.stored.new_full({size}, -0.0, exact_type(out.stored.scalar_type()));
    for (const Addend& addend : addends) total.add_(load(addend.values) * addend.factor);
    store(out, total);
    return std::nullopt;
  }
  std::vector<double> squares((size + kChunk - 1) / kChunk);
  at::parallel_for(0, std::ssize(squares), 1, [&](int64_t first, int64_t last) {
    std::vector<Term> terms(addends.size());
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const int64_t offset = chunk * kChunk;
      for (size_t i = 0; i < terms.size(); ++i) {
        terms[i] = {elements_at(addends[i].values, offset), static_cast<float>(addends[i].factor)};
      }
      squares[chunk] =
          kernels->sum(elements_at(out, offset), terms.data(), static_cast<int>(terms.size()),
                       std::min(kChunk, size - offset));
    }
  });
  return std::accumulate(squares.begin(), squares.end(), 0.0);
}

at::Tensor sums_of_squares(const std::vector<Addend>& addends) {
  const auto has_kernels = [](const Addend& each) {
    return device_kernels_for(each.values.stored) != nullptr;
  };
  if (!std::ranges::all_of(addends, has_kernels))
    return at::stack(transformed(addends, squares_with_aten));
  const auto items = transformed(addends, [](const Addend& each) {
    return NormItem{elements_at(each.values, 0), each.values.stored.numel(), each.factor};
  });
  const at::Tensor& any = addends.front().values.stored;
  const at::Tensor partials = any.new_empty({std::ssize(items), kPartialSums}, at::kDouble);
  const c10::DeviceGuard guard(any.device());
  in_launches(items, [&](const LaunchList<NormItem>& list, int64_t first) {
    device_kernels_for(any)->norm(current_queue(any.device()), list,
                                  partials.data_ptr<double>() + first * kPartialSums);
  });
  return partials.sum(1);
}

at::Tensor widen(const Values& values) {
  const auto type = exact_type(values.stored.scalar_type());
  if (!values.low_bits.defined()) return values.stored.to(type, false, /*copy=*/true);
  at::Tensor wide = values.stored.new_empty({values.stored.numel()}, type);
  sum({wide}, {{values}});
  return wide;
}

at::Tensor round_as_trained(const at::Tensor& values) {
  const at::Tensor bits = values.view(at::kInt);
  return bits.bitwise_or(bits.bitwise_and(0xFFFF).eq(0x8000)).view(at::kFloat);
}

void assign(const Values& out, const at::Tensor& value) {
  if (out.low_bits.defined()) {
    sum(out, {{{value.to(out.stored.device(), at::kFloat).contiguous()}}});
  } else {
    out.stored.copy_(value);
  }
}

void carry_low_bits(const Values& before, const at::Tensor& after) {
  const at::Tensor changed = before.stored != after;
  if (after.scalar_type() == at::kBFloat16) {
    before.low_bits.masked_fill_(changed, 0);
  } else {
    before.low_bits.copy_(at::where(changed, after.to(at::kFloat), before.low_bits));
  }
}

}  // namespace aliquot
