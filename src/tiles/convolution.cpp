// Convolutions in one to three dimensions, and their gradients. The gradient of one's input is the
// transposed one, and the other way round. Channels are never cut.
#include <ATen/native/ConvUtils.h>

#include <ATen/ops/zeros.h>
#include "base/transformed.h"
#include "tiles/convolution_kernels.h"
#include "tiles/distributed.h"
#include "tiles/joins.h"
#include "tiles/leaf.h"
#include "tiles/partial_sum.h"
#include "tiles/reduce.h"
#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/views.h"

namespace aliquot::tiles {
namespace {

struct Convolution {
  explicit Convolution(const RuleCall& call)
      : input(call.tensor("input")),
        weight(call.tensor("weight")),
        transposed(call["transposed"].toBool()),
        groups(call["groups"].toInt()) {
    const int64_t rank = weight.dim() - 2;
    if (rank < 1 || rank > 3 || input.dim() != weight.dim() || groups < 1) return;
    window = {Shape(weight.sizes().slice(2)), call.ints("stride", rank),
              call.ints("dilation", rank), call.ints("padding", rank)};
    output_padding = call.ints("output_padding", rank);
    for (const Shape* list : {&window.stride, &window.dilation, &window.padding}) {
      if (std::ssize(*list) != rank || std::ranges::min(*list) < (list == &window.padding ? 0 : 1))
        return;
    }
    if (input.size(1) != (transposed ? weight.size(0) : weight.size(1) * groups) ||
        input.dtype() != weight.dtype() || (transposed && std::ssize(output_padding) != rank)) {
      return;
    }
    sizes = {input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
    for (int64_t axis = 0; axis < rank; ++axis) {
      const int64_t size = input.size(axis + 2);
      const int64_t beyond = window.reach(axis) - 2 * window.padding[axis];
      sizes.push_back(transposed ? (size - 1) * window.stride[axis] + beyond + output_padding[axis]
                                 : floor_div(size - beyond, window.stride[axis]) + 1);
    }
    const at::Tensor bias = call.tensor("bias");
    if (std::ranges::min(sizes) < 1 || input.numel() == 0 ||
        (bias.defined() && !bias.sizes().equals({sizes[1]}))) {
      sizes.clear();
    }
  }

  /// The kernel that torch would run it whole with.
  at::native::ConvBackend backend() const {
    // Torch runs one dimension as two. Given one, it would copy the input to choose.
    const bool flat = window.rank() == 1;
    const auto symbolic = [flat](const Shape& list, int64_t first) {
      std::vector<c10::SymInt> all(list.begin(), list.end());
      if (flat) all.insert(all.begin(), first);
      return all;
    };
    return at::native::select_conv_backend(
        flat ? input.unsqueeze(2) : input, flat ? weight.unsqueeze(2) : weight, std::nullopt,
        symbolic(window.stride, 1), symbolic(window.padding, 0), symbolic(window.dilation, 1),
        transposed, symbolic(output_padding, 0), groups, std::nullopt);
  }

  /// As that lays out the result, and the input's gradient.
  Shape strides_for(at::IntArrayRef own) const {
    if (window.rank() == 1) return row_major_strides(own);
    return strides_in(at::native::_determine_backend_memory_format(input, weight, backend()), own);
  }

  at::Tensor input;
  at::Tensor weight;
  bool transposed;
  int64_t groups;
  Window window;
  Shape output_padding;
  /// Of the result. Empty if torch would refuse the call.
  Shape sizes;
};

Region all_of(const NodePtr& node) {
  return {node, box_of(node->sizes)};
}

Box with_channels_of(const Node& node, Box box) {
  box[1] = {0, node.sizes[1]};
  return box;
}

double flops_for(const Node& weight, int64_t channels) {
  return 2 * static_cast<double>(c10::multiply_integers(weight.sizes)) /
         static_cast<double>(channels);
}

/// `inputs` are the input, the weight, and the bias if there is one.
NodePtr direct(const std::vector<NodePtr>& inputs, const Window& window, int64_t groups,
               at::IntArrayRef sizes) {
  Recipe recipe{inputs};
  const NodePtr input = recipe.inputs[0] = window.pad(inputs[0], sizes, 0);
  const std::vector<NodePtr> parameters(inputs.begin() + 1, inputs.end());
  recipe.regions = [=](const Box& box) {
    Regions regions = window.regions(input, with_channels_of(*input, box));
    for (const NodePtr& parameter : parameters) regions.push_back(all_of(parameter));
    return regions;
  };
  recipe.kernel = [=](const Box& box, const Tiles& tiles) {
    const bool biased = parameters.size() > 1;
    return convolve(window.patch(with_channels_of(*input, box), tiles),
                    tiles[tiles.size() - parameters.size()], biased ? tiles.back() : at::Tensor(),
                    window.stride, groups);
  };
  recipe.whole.set(1);
  recipe.scratch = convolution_scratch(*inputs[1]);
  recipe.unfolding = unfolded_elements(*inputs[1], groups) / static_cast<double>(sizes[1]);
  recipe.flops = flops_for(*inputs[1], sizes[1]);
  return lazy(sizes, input->options, std::move(recipe));
}

/// With a stride of 1, a transposed convolution is a direct one with this weight.
NodePtr mirrored(const NodePtr& weight, int64_t groups) {
  Shape sizes = weight->sizes;
  sizes[0] = weight->sizes[1] * groups;
  sizes[1] = weight->sizes[0] / groups;
  const Dims all = dims_between(0, weight->dim());
  Recipe recipe = reading({broadcast(weight, sizes, all)});
  recipe.kernel = [=](const Box&, const Tiles& in) {
    return in[0]
        .unflatten(0, {groups, -1})
        .transpose(1, 2)
        .reshape(sizes)
        .flip(listed(all >> 2 << 2));
  };
  recipe.whole = all;
  return lazy(sizes, weight->options, std::move(recipe));
}

/// `window` is that of the direct convolution from the result to the input.
NodePtr transposed(std::vector<NodePtr> inputs, Window window, int64_t groups, const Shape& sizes) {
  if (std::ranges::max(window.stride) == 1) {
    for (int64_t axis = 0; axis < window.rank(); ++axis)
      window.padding[axis] = window.reach(axis) - 1 - window.padding[axis];
    inputs[1] = mirrored(inputs[1], groups);
    return direct(inputs, window, groups, sizes);
  }
  const NodePtr input = inputs[0];
  const auto source = [=](const Box& box) {
    return window.outputs_of(with_channels_of(*input, box), input->sizes);
  };
  Recipe recipe{inputs};
  recipe.regions = [=](const Box& box) {
    Regions regions{{input, source(box)}};
    for (size_t i = 1; i < inputs.size(); ++i) regions.push_back(all_of(inputs[i]));
    return regions;
  };
  recipe.kernel = [=](const Box& box, const Tiles& tiles) {
    Box reached = window.inputs_of(source(box));
    reached[1] = box[1];
    const at::Tensor result =
        tiles[0].numel() == 0
            ? tiles[0].new_zeros(sizes_of(box))
            : pad_tile(convolve_transposed(tiles[0], tiles[1], window, groups), reached, box, 0);
    Shape by_channel(window.rank() + 1, 1);
    by_channel[0] = -1;
    return tiles.size() > 2 ? result.add_(tiles[2].reshape(by_channel)) : result;
  };
  recipe.whole.set(1);
  recipe.scratch = 2 * convolution_scratch(*inputs[1]);
  recipe.unfolding = unfolded_elements(*inputs[1], groups) /
                     static_cast<double>(sizes[1] * c10::multiply_integers(window.stride));
  recipe.flops =
      flops_for(*inputs[1], sizes[1]) / static_cast<double>(c10::multiply_integers(window.stride));
  return lazy(sizes, input->options, std::move(recipe));
}

/// The gradients of the weight of a direct convolution from `input` to `output`, and with `biased`
/// the sum of each of the output's channels.
std::vector<NodePtr> parameter_gradients(const Convolution& convolution, const NodePtr& input,
                                         const NodePtr& output, bool biased) {
  const Window& window = convolution.window;
  const NodePtr weight = constant(convolution.weight.sizes(), input->options, 0);
  const NodePtr source = window.pad(input, output->sizes, 0);
  Sweep sweep{box_of(output->sizes), [&](const Box& box) {
                Regions regions = window.regions(source, with_channels_of(*source, box));
                regions.push_back({output, box});
                return regions;
              }};
  sweep.own_bytes = [&](const Box& box) {
    double read = 0;
    for (const Region& region : sweep.regions(box))
      read += static_cast<double>(region.node->bytes(region.box));
    const double unfolded = unfolded_elements(*weight, convolution.groups) *
                            static_cast<double>(output->bytes(box)) /
                            static_cast<double>(output->sizes[1]);
    return static_cast<int64_t>(2 * convolution_scratch(*weight) * read + unfolded) +
           3 * weight->bytes();
  };
  sweep.whole.set(1);
  Recipe reads{{source, output}};
  reads.whole = sweep.whole;
  const Sharding sharding = infer_sharding(output->sizes, reads);
  Tiles totals;
  sweep_own_part(sweep, sharding, [&](const Box& box, const Tiles& tiles) {
    Tiles shares{weight_gradient(window.patch(with_channels_of(*source, box), tiles), tiles.back(),
                                 weight->sizes, window.stride, convolution.groups)};
    if (biased) shares.push_back(sum_over(tiles.back(), dims_between(0, output->dim()).reset(1)));
    add_to(totals, shares);
  });
  if (totals.empty()) {
    totals = {at::zeros(weight->sizes, weight->options.dtype(wide_type(weight->type())))};
    if (biased) totals.push_back(totals[0].new_zeros({output->sizes[1]}));
  }
  if (biased) totals[1] = totals[1].flatten();
  return transformed(totals, [&](const at::Tensor& total) -> NodePtr {
    return sharding.is_split() ? std::make_shared<PartialSum>(sharding.group, fixed(total))
                               : fixed(total);
  });
}

Results convolution_backward(const RuleCall& call, const Convolution& convolution) {
  const c10::List<bool> wanted = call["output_mask"].toBoolList();
  const NodePtr gradient = call.node("grad_output");
  const at::ScalarType type = gradient->type();
  torch::jit::Stack results(3, at::Tensor());
  std::vector<NodePtr> totals;
  if (wanted[1]) {
    const NodePtr input = node_of(convolution.input);
    totals = convolution.transposed ? parameter_gradients(convolution, gradient, input, false)
                                    : parameter_gradients(convolution, input, gradient, wanted[2]);
    results[1] = tensor_of(cast(totals[0], type));
  }
  if (wanted[2]) {
    const Dims others = dims_between(0, gradient->dim()).reset(1);
    const NodePtr sum =
        totals.size() > 1 ? totals[1] : sums({gradient}, others, 1, std::identity())[0];
    results[2] = tensor_of(cast(reshape(sum, {gradient->sizes[1]}), type));
  }
  if (!wanted[0]) return results;
  const Shape sizes(convolution.input.sizes());
  const NodePtr node = product({gradient, node_of(convolution.weight)}, [&](const auto& inputs) {
    return convolution.transposed
               ? direct(inputs, convolution.window, convolution.groups, sizes)
               : transposed(inputs, convolution.window, convolution.groups, sizes);
  });
  results[0] = tensor_of(node, convolution.strides_for(sizes));
  return results;
}

}  // namespace

Demand convolution_demand(const RuleCall& call) {
  using at::native::ConvBackend;
  const Convolution convolution(call);
  if (convolution.sizes.empty()) return {};
  const auto& [input, weight, is_transposed, groups, window, output_padding, sizes] = convolution;
  const int64_t in = bytes_of(input.sizes(), input);
  const int64_t out = bytes_of(sizes, input);
  Demand demand{call.is_backward() ? in : out, in + out};
  if (!input.is_cpu()) return demand;
  // Layers would take the views that choosing makes for the program's own.
  const Unintercepted plain;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const ConvBackend backend = convolution.backend();
  if (backend == ConvBackend::Mkldnn || backend == ConvBackend::MkldnnTranspose) return demand;
  const at::IntArrayRef positions = is_transposed ? input.sizes() : at::IntArrayRef(sizes);
  demand.scratch = bytes_of(positions, input) / positions[1] * (weight.numel() / weight.size(0));
  return demand;
}

Results convolution(const RuleCall& call) {
  const Convolution convolution(call);
  if (convolution.sizes.empty() || convolution.input.is_complex()) return std::nullopt;
  if (call.is_backward()) return convolution_backward(call, convolution);
  std::vector<NodePtr> inputs{node_of(convolution.input), node_of(convolution.weight)};
  if (const NodePtr bias = call.node("bias")) inputs.push_back(bias);
  const Shape& sizes = convolution.sizes;
  const NodePtr node = product(inputs, [&](const auto& own) {
    return convolution.transposed ? transposed(own, convolution.window, convolution.groups, sizes)
                                  : direct(own, convolution.window, convolution.groups, sizes);
  });
  return call.give(node, convolution.strides_for(sizes));
}

}  // namespace aliquot::tiles
