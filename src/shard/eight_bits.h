// Blockwise int8 quantization: each block is an fp32 scale, and multiples of it from -127 to 127.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/layout.h"

namespace aliquot {

/// Whether it is a matrix of a kernel's dtype. Biases and norms save few bytes, and suffer most.
bool suits_eight_bits(const Layout::Parameter& parameter);
/// Whether any parameter of `unit` is worth quantizing.
bool suits_eight_bits(const Layout& layout, int unit);

/// The bytes that `size` elements take with their scales: a multiple of 16.
int64_t eight_bit_bytes(int64_t size);

/// Error feedback: what rounding has left out so far is `values` times `unit`.
struct Residual {
  at::Tensor values = {};
  double unit = 1;
};

/// Tensors are flat. A non-finite element makes its whole block so, and leaves no residual.
void to_eight_bits(const at::Tensor& elements, const at::Tensor& bytes,
                   const Residual& residual = {});
void from_eight_bits(const at::Tensor& bytes, const at::Tensor& elements);

}  // namespace aliquot
