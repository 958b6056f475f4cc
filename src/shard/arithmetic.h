// Sums and conversions on flat tensors: by kernels where there are any, and otherwise by ATen.
//
// [Note: low bits]
// An fp32 master weight, or an fp32 sum of gradients, is stored as the 16-bit tensor that the model
// computes with and a tensor of *low bits*. For bf16 those are the 16 bits that rounding dropped,
// so no byte is stored twice. For fp16 they are the whole fp32 value.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "shard/launches.h"

namespace aliquot {

/// A flat, contiguous tensor, and its low bits if it has any; see [Note: low bits].
struct Values {
  at::Tensor stored;
  at::Tensor low_bits = {};

  Values part(Range range) const;
  Values to(at::Device device) const {
    return {stored.to(device), low_bits.defined() ? low_bits.to(device) : low_bits};
  }
};

/// One term of a sum: `values` times `factor`.
struct Addend {
  Values values;
  double factor = 1;
};

/// Kernels split their work at fixed places, so that results do not depend on the thread count.
inline constexpr int64_t kChunk = int64_t{1} << 16;

/// The inverse of `format_of`, for any format but kOther.
at::ScalarType dtype_of(Format format);
Format format_of(at::ScalarType type);
at::ScalarType low_bits_type(Format format);
/// fp32 for half precision, and otherwise `type`.
at::ScalarType exact_type(at::ScalarType type);

/// The CPU kernels for `tensor`, or null if it is on an accelerator or ATen must do its arithmetic.
const Kernels* kernels_for(const at::Tensor& tensor);
/// The accelerator's kernels for `tensor`, or null if it is on a CPU or ATen must compute.
const DeviceKernels* device_kernels_for(const at::Tensor& tensor);
Elements elements_at(const Values& values, int64_t offset);

/// Sets `out` to the sum of the addends, in order and in fp32 at least. Gives the sum of the
/// result's squares, but only where that needs no wait for the device.
std::optional<double> sum(const Values& out, const std::vector<Addend>& addends);

/// Gives doubles on the device: for each addend, of which there must be one, its squared norm.
at::Tensor sums_of_squares(const std::vector<Addend>& addends);

/// Joins a tensor and its low bits into a new tensor of the `exact_type`.
at::Tensor widen(const Values& values);

/// fp32 values whose cast to bf16 is the weight that a master of `values` has: ties are moved off.
at::Tensor round_as_trained(const at::Tensor& values);

void assign(const Values& out, const at::Tensor& value);

/// Rewrites the low bits of `before` to go with `after`: unchanged elements keep their master
/// value, and changed ones become exactly what was written.
void carry_low_bits(const Values& before, const at::Tensor& after);

at::Tensor part(const at::Tensor& flat, Range range);

}  // namespace aliquot
