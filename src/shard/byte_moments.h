// Adam's moments in a byte each, as kernels/formats.h has them, for all but the update itself.
#pragma once

#include <ATen/core/Tensor.h>

namespace aliquot {

/// Both give a flat tensor on the CPU. `moment` is 0 or 1. The second rounds to the nearest, so it
/// undoes the first.
at::Tensor moment_from_bytes(int moment, const at::Tensor& bytes);
at::Tensor moment_to_bytes(int moment, const at::Tensor& values);

}  // namespace aliquot
