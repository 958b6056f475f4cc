// Numbers in 8 bits: each block of them is a scale, and whole multiples of it from -127 to 127.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/layout.h"

namespace aliquot {

/// Whether a unit has matrices, in a format that is worth shortening. Biases and norms are too few
/// bytes to matter, and suffer most.
bool suits_eight_bits(const Layout& layout, int unit);

/// For `size` numbers. A multiple of 16.
int64_t eight_bit_bytes(int64_t size);

/// What rounding has left over, to go with the next numbers: `values` times `unit`.
struct Residual {
  at::Tensor values = {};
  double unit = 1;
};

/// Tensors are flat. A number that is not finite makes its whole block so, and leaves no residual.
void to_eight_bits(const at::Tensor& numbers, const at::Tensor& bytes,
                   const Residual& residual = {});
void from_eight_bits(const at::Tensor& bytes, const at::Tensor& numbers);

}  // namespace aliquot
