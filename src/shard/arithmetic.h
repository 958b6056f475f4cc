// Sums and conversions on flat tensors: by kernels where there are any, and otherwise by ATen.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "shard/launches.h"

namespace aliquot {

/// The tensors' counterpart of Numbers. Both are flat and contiguous; `rest` may be undefined.
struct Values {
  at::Tensor narrow;
  at::Tensor rest = {};

  Values part(Range range) const;
};

struct Addend {
  Values values;
  double factor = 1;
};

/// Kernels split their work at fixed places, so that results do not depend on the thread count.
inline constexpr int64_t kChunk = int64_t{1} << 16;

/// `precision` is one that `check_precision` takes.
at::ScalarType type_of_precision(const std::string& precision);
/// Throws OptionError.
void check_precision(std::string_view option, const std::string& value);
Format format_of(at::ScalarType type);
at::ScalarType rest_type(Format format);
/// fp32 for half precision, and otherwise `type`.
at::ScalarType exact_type(at::ScalarType type);

/// If both are null, ATen must do the arithmetic on `tensor`.
const Kernels* kernels_for(const at::Tensor& tensor);
const DeviceKernels* device_kernels_for(const at::Tensor& tensor);
Numbers numbers_at(const Values& values, int64_t offset);

/// As Kernels::sum. Gives the sum of squares only where that needs no wait for the device.
std::optional<double> sum(const Values& out, const std::vector<Addend>& addends);

/// A vector of doubles on the device: the sum of the squares of each addend times its factor. There
/// is one at least.
at::Tensor sums_of_squares(const std::vector<Addend>& addends);

/// A new tensor of the exact type.
at::Tensor widen(const Values& values);

void assign(const Values& out, const at::Tensor& value);

/// Rewrites `before.rest` to go with `after`: numbers that changed are exactly what was written.
void carry_rest(const Values& before, const at::Tensor& after);

at::Tensor part(const at::Tensor& flat, Range range);

}  // namespace aliquot
