// Max pooling. Its indices are never stored: they are found again from the input, which backward
// has anyway.
#include <ATen/TensorOperators.h>
#include <ATen/native/Pool.h>
#include <ATen/ops/arange.h>

#include "tiles/rules.h"
#include "tiles/window.h"

namespace aliquot::tiles {
namespace {

/// The position in the input's plane of each element of the patch for the outputs in `box`.
at::Tensor plane_positions(const Window& window, const Box& box, const Window::Patch& patch,
                           at::IntArrayRef input) {
  const Box inputs = window.inputs_of(box);
  at::Tensor positions = patch.input.new_zeros({}, at::kLong);
  for (int64_t axis = 0; axis < window.rank(); ++axis) {
    const int64_t dim = std::ssize(box) - window.rank() + axis;
    at::Tensor own = at::arange(patch.input.size(dim), positions.options());
    const int64_t slab = patch.dilation[axis];
    if (slab != window.dilation[axis])
      own = own.div(slab, "floor") * window.dilation[axis] + own % slab;
    own += inputs[dim].begin;
    // Padding wins only a window that is all -inf, where torch gives the first element inside.
    own = own.where(own >= 0, own.remainder(window.dilation[axis])).clamp_max(input[dim] - 1);
    positions = positions.unsqueeze(-1) * input[dim] + own;
  }
  return positions;
}

Results max_pool_forward(const RuleCall& call, const at::Tensor& self, const Window& window) {
  TileKernel kernel(call, {0});
  Shape sizes(self.sizes());
  for (int64_t axis = 0; axis < window.rank(); ++axis) {
    int64_t& size = sizes[self.dim() - window.rank() + axis];
    size = at::native::pooling_output_shape(size, window.kernel[axis], window.padding[axis],
                                            window.stride[axis], window.dilation[axis],
                                            call["ceil_mode"].toBool());
  }
  if (std::ranges::min(sizes) < 1) return std::nullopt;
  kernel.set("padding", std::vector<int64_t>(window.rank()));
  kernel.set("ceil_mode", false);
  const NodePtr input = window.pad(node_of(self), sizes, -HUGE_VAL);
  torch::jit::Stack results;
  for (const bool indices : {false, true}) {
    Recipe recipe{{input}, [=](const Box& box) { return window.regions(input, box); }};
    recipe.kernel = [=, whole = Shape(self.sizes())](const Box& box, const Tiles& tiles) {
      const Window::Patch patch = window.patch(box, tiles);
      TileKernel own = kernel;
      own.set("dilation", at::IntArrayRef(patch.dilation));
      const Tiles pooled = own({patch.input});
      return indices ? plane_positions(window, box, patch, whole).take(pooled[1]) : pooled[0];
    };
    recipe.scratch = 1.5;
    const NodePtr node = lazy(sizes, self.options().dtype(indices ? at::kLong : self.scalar_type()),
                              std::move(recipe));
    results.emplace_back(tensor_of(node, suggested_strides(sizes, self)));
  }
  return results;
}

Results max_pool_backward(const RuleCall& call, const at::Tensor& self, const Window& window) {
  const NodePtr gradient = call.node("grad_output");
  const NodePtr indices = call.node("indices");
  Recipe recipe{{gradient, indices}, [=](const Box& box) {
                  const Box outputs = window.outputs_of(box, gradient->sizes);
                  return Regions{{gradient, outputs}, {indices, outputs}};
                }};
  recipe.kernel = [first = self.dim() - window.rank(), whole = Shape(self.sizes())](
                      const Box& box, const Tiles& in) {
    at::Tensor result = in[0].new_zeros(sizes_of(box), math_type(in[0].scalar_type()));
    if (in[0].numel() == 0) return result;
    at::Tensor rest = in[1];
    at::Tensor inside = rest >= 0;
    at::Tensor local = rest.new_zeros({});
    for (int64_t dim = std::ssize(box) - 1; dim >= first; --dim) {
      const at::Tensor own = rest % whole[dim] - box[dim].begin;
      inside &= (own >= 0) & (own < box[dim].size());
      local = local + own * result.stride(dim);
      rest = rest.div(whole[dim], "trunc");
    }
    result.flatten(first).scatter_add_(first, (local * inside).flatten(first),
                                       in[0].where(inside, 0).to(result.dtype()).flatten(first));
    return result;
  };
  recipe.scratch = 2;
  return call.give(lazy(self.sizes(), self.options(), std::move(recipe)),
                   suggested_strides(self.sizes(), self));
}

}  // namespace

Results max_pool(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  const int64_t rank = call.name().starts_with("max_pool2d") ? 2 : 3;
  Window window{call.ints("kernel_size", rank), call.ints("stride", rank),
                call.ints("dilation", rank), call.ints("padding", rank)};
  if (window.stride.empty()) window.stride = window.kernel;
  for (const Shape* list : {&window.kernel, &window.stride, &window.dilation, &window.padding}) {
    if (std::ssize(*list) != rank) return std::nullopt;
  }
  if (self.dim() <= rank || !self.is_floating_point()) return std::nullopt;
  return call.is_backward() ? max_pool_backward(call, self, window)
                            : max_pool_forward(call, self, window);
}

}  // namespace aliquot::tiles
