// Convolutions of one tile, with no padding.
//
// For a small 3D input torch's CPU convolution unfolds it, which takes the kernel's volume times
// its memory and ten times as long. A tile is always small, so these ask for oneDNN by name.
#pragma once

#include "tiles/window.h"

namespace aliquot::tiles {

/// Scratch space, in multiples of what the kernel reads and writes.
double convolution_scratch(const Node& weight);
/// How many elements the kernel unfolds for each position of its window; 0 if it does not.
double unfolded_elements(const Node& weight, int64_t groups);

at::Tensor convolve(const Window::Patch& patch, const at::Tensor& weight, const at::Tensor& bias,
                    at::IntArrayRef stride, int64_t groups);
at::Tensor convolve_transposed(const at::Tensor& input, const at::Tensor& weight,
                               const Window& window, int64_t groups);
/// The gradient of a weight of `sizes` for `convolve`.
at::Tensor weight_gradient(const Window::Patch& patch, const at::Tensor& gradient,
                           at::IntArrayRef sizes, at::IntArrayRef stride, int64_t groups);

}  // namespace aliquot::tiles
