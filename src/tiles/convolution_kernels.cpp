#include "tiles/convolution_kernels.h"

#include <ATen/Context.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/mkldnn_convolution.h>

namespace aliquot::tiles {
namespace {

bool has_onednn(at::TensorOptions options) {
  return options.device().is_cpu() && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn() &&
         math_type(c10::typeMetaToScalarType(options.dtype())) == at::kFloat;
}

/// Most CPUs have no quick convolution in half precision.
at::Tensor for_kernel(const at::Tensor& tile) {
  return tile.defined() && tile.is_cpu() ? tile.to(math_type(tile.scalar_type())) : tile;
}

bool asks_for_onednn(const at::Tensor& tile) {
  return tile.dim() == 5 && has_onednn(tile.options());
}

}  // namespace

double convolution_scratch(const Node& weight) {
  return math_type(weight.type()) == weight.type() ? 1 : 4;
}

double unfolded_elements(const Node& weight, int64_t groups) {
  if (has_onednn(weight.options) || !weight.options.device().is_cpu()) return 0;
  return static_cast<double>(groups *
                             c10::multiply_integers(at::IntArrayRef(weight.sizes).slice(1)));
}

at::Tensor convolve(const Window::Patch& patch, const at::Tensor& weight, const at::Tensor& bias,
                    at::IntArrayRef stride, int64_t groups) {
  const Shape none(stride.size());
  if (!asks_for_onednn(patch.input)) {
    return at::convolution(for_kernel(patch.input), for_kernel(weight), for_kernel(bias), stride,
                           none, patch.dilation, false, none, groups);
  }
  // In this layout oneDNN reorders neither the input nor the result.
  const auto channels_last = [](const at::Tensor& tile) {
    return tile.to(at::kFloat, false, false, at::MemoryFormat::ChannelsLast3d);
  };
  return at::mkldnn_convolution(channels_last(patch.input), channels_last(weight), for_kernel(bias),
                                none, stride, patch.dilation, groups);
}

at::Tensor convolve_transposed(const at::Tensor& input, const at::Tensor& weight,
                               const Window& window, int64_t groups) {
  const Shape none(window.rank());
  // Unfolding wastes nothing where windows do not overlap.
  const bool onednn = asks_for_onednn(input) && window.kernel != window.stride;
  const at::Tensor result = at::convolution(
      onednn ? for_kernel(input).to_mkldnn() : for_kernel(input), for_kernel(weight), {},
      window.stride, none, window.dilation, true, none, groups);
  return result.to_dense();
}

at::Tensor weight_gradient(const Window::Patch& patch, const at::Tensor& gradient,
                           at::IntArrayRef sizes, at::IntArrayRef stride, int64_t groups) {
  const Shape none(stride.size());
  const auto prepared = [](const at::Tensor& tile) {
    return asks_for_onednn(tile) ? for_kernel(tile).to_mkldnn() : for_kernel(tile);
  };
  const at::Tensor weight = for_kernel(gradient.new_empty({1})).expand(sizes);
  return std::get<1>(at::convolution_backward(prepared(gradient), prepared(patch.input), weight,
                                              std::nullopt, stride, none, patch.dilation, false,
                                              none, groups, {false, true, false}))
      .to_dense();
}

}  // namespace aliquot::tiles
