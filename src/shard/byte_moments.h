// Adam's moments in a byte each, as kernels/formats.h has them, for all but the update itself.
#pragma once

#include <ATen/core/Tensor.h>

namespace aliquot {

/// Gives a flat fp32 tensor on the CPU. `moment` is 0 for exp_avg and 1 for exp_avg_sq.
at::Tensor moment_from_bytes(int moment, const at::Tensor& bytes);
/// Gives flat bytes on the CPU. It rounds to the nearest, so it undoes `moment_from_bytes`.
at::Tensor moment_to_bytes(int moment, const at::Tensor& values);

}  // namespace aliquot
