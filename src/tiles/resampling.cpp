// Upsampling, average pooling, padding by reflection or replication, and flipping, each as a
// separable map.
#include <ATen/WrapDimUtils.h>
#include <ATen/native/AdaptivePooling.h>
#include <ATen/native/Pool.h>
#include <ATen/native/UpSample.h>

#include "tiles/rules.h"
#include "tiles/separable.h"

namespace aliquot::tiles {
namespace {

/// Each element of a window takes a kernel of its own.
constexpr int64_t kWidestWindow = 4096;

using Axes = std::vector<Axis>;

bool is_named(const RuleCall& call, std::string_view part) {
  return call.name().find(part) != std::string_view::npos;
}

/// The digit in a name like "avg_pool2d".
int64_t rank_of(const RuleCall& call) {
  return call.name()[call.name().find_first_of("123")] - '0';
}

/// Torch's own index arithmetic, in the precision that its kernels use for the tensor.
template <class Real>
std::function<Taps(int64_t)> interpolation(const RuleCall& call, int64_t in, int64_t out,
                                           std::optional<double> scale) {
  namespace native = at::native;
  if (is_named(call, "nearest")) {
    const auto index = is_named(call, "exact") ? native::nearest_exact_idx : native::nearest_idx;
    return [=](int64_t at) { return Taps{{index(at, in, out, scale)}}; };
  }
  const bool corners = call["align_corners"].toBool();
  const Real ratio = native::area_pixel_compute_scale<Real>(in, out, corners, scale);
  if (!is_named(call, "cubic")) {
    return [=](int64_t at) {
      std::array<int64_t, 2> index{};
      std::array<Real, 2> weight{};
      native::compute_source_index_and_lambda<Real, Real>(index[0], index[1], weight[0], weight[1],
                                                          ratio, at, in, out, corners);
      return Taps{{index[0], weight[0]}, {index[1], weight[1]}};
    };
  }
  return [=](int64_t at) {
    int64_t index = 0;
    Real fraction = 0;
    native::guard_index_and_lambda(
        native::area_pixel_compute_source_index<Real>(ratio, at, corners, true), in, index,
        fraction);
    std::array<Real, 4> weights{};
    native::get_cubic_upsample_coefficients<Real>(weights.data(), fraction);
    Taps taps;
    for (const Real weight : weights)
      taps.push_back({std::clamp<int64_t>(index++ - 1, 0, in - 1), weight});
    return taps;
  };
}

Axes upsampling(const RuleCall& call, const Shape& input) {
  const int64_t rank = rank_of(call);
  const Shape output = call.ints("output_size", rank);
  Axes axes;
  for (int64_t axis = 0; axis < std::ssize(output); ++axis) {
    const int64_t dim = std::ssize(input) - rank + axis;
    const auto scale = call.arguments[call.arguments.size() - rank + axis].toOptional<double>();
    // Some of torch's nearest kernels ignore a scale that makes no other size than 1 or 2 would.
    const bool doubles = output[axis] == input[dim] || output[axis] == 2 * input[dim];
    if (is_named(call, "nearest") && doubles && scale && *scale != std::floor(*scale)) return {};
    // So does bicubic's backward, where the size stays.
    if (is_named(call, "cubic") && output[axis] == input[dim] && scale && *scale != 1) return {};
    const auto taps =
        call.tensor(0).scalar_type() == at::kDouble ? interpolation<double> : interpolation<float>;
    axes.push_back(
        axis_of(dim, input[dim], output[axis], taps(call, input[dim], output[axis], scale)));
  }
  return axes;
}

Taps even_taps(Range inputs, int64_t divisor) {
  Taps taps;
  for (int64_t input = inputs.begin; input < inputs.end; ++input)
    taps.push_back({input, 1 / static_cast<double>(divisor)});
  return taps;
}

Axes average_pooling(const RuleCall& call, const Shape& input) {
  const int64_t rank = rank_of(call);
  const Shape kernel = call.ints("kernel_size", rank);
  const Shape stride = call.ints("stride", rank).empty() ? kernel : call.ints("stride", rank);
  const Shape padding = call.ints("padding", rank);
  const auto given = call["divisor_override"].toOptional<int64_t>();
  Axes axes;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t dim = std::ssize(input) - rank + axis;
    const Range all{0, input[dim]};
    const int64_t outputs = at::native::pooling_output_shape<int64_t>(
        all.end, kernel.at(axis), padding.at(axis), stride.at(axis), 1, call["ceil_mode"].toBool());
    const int64_t edge = call["count_include_pad"].toBool() ? padding[axis] : 0;
    axes.push_back(axis_of(dim, all.end, outputs, [=](int64_t at) {
      const Range window = Range{0, kernel[axis]}.shifted(at * stride[axis] - padding[axis]);
      const int64_t counted = intersect(window, {-edge, all.end + edge}).size();
      return even_taps(intersect(window, all), !given ? counted : axis == 0 ? *given : 1);
    }));
  }
  return axes;
}

Axes adaptive_pooling(const RuleCall& call, const Shape& input) {
  const int64_t rank = rank_of(call);
  const Shape output = call.is_backward() ? Shape(call.tensor(0).sizes().slice(input.size() - rank))
                                          : call.ints("output_size", rank);
  Axes axes;
  for (int64_t axis = 0; axis < std::ssize(output); ++axis) {
    const int64_t dim = std::ssize(input) - rank + axis;
    axes.push_back(
        axis_of(dim, input[dim], output[axis], [in = input[dim], out = output[axis]](int64_t at) {
          const Range window{at::native::start_index(at, out, in),
                             at::native::end_index(at, out, in)};
          return even_taps(window, window.size());
        }));
  }
  return axes;
}

Axis reflection(int64_t dim, int64_t size, int64_t before, int64_t after) {
  TORCH_CHECK(before < size && after < size, "Padding size should be less than the corresponding ",
              "input dimension, but got padding (", before, ", ", after, ") for a size of ", size);
  const int64_t last = size - 1;
  const auto source = [=](int64_t at) { return last - std::abs(last - std::abs(at - before)); };
  Axis axis =
      axis_of(dim, size, before + size + after, [=](int64_t at) { return Taps{{source(at)}}; });
  axis.inputs_of = [=](Range outputs) {
    const auto [low, high] = std::minmax({source(outputs.begin), source(outputs.end - 1)});
    const auto has = [&](int64_t at) { return at >= outputs.begin && at < outputs.end; };
    return Range{has(before) ? 0 : low, has(before + last) ? size : high + 1};
  };
  axis.outputs_of = [=, all = Range{0, axis.outputs}](Range inputs) {
    return intersect(all, {inputs.begin <= before ? 0 : inputs.begin + before,
                           inputs.end > last - after ? all.end : inputs.end + before});
  };
  return axis;
}

Axes padding(const RuleCall& call, const Shape& input) {
  const Shape amounts = call.ints("padding", 2 * rank_of(call));
  Axes axes;
  for (size_t pair = 0; pair + 1 < amounts.size(); pair += 2) {
    const auto dim = static_cast<int64_t>(input.size() - 1 - pair / 2);
    const int64_t size = input.at(dim);
    const int64_t before = amounts[pair];
    axes.push_back(is_named(call, "reflection")
                       ? reflection(dim, size, before, amounts[pair + 1])
                       : axis_of(dim, size, before + size + amounts[pair + 1], [=](int64_t at) {
                           return Taps{{std::clamp<int64_t>(at - before, 0, size - 1)}};
                         }));
  }
  return axes;
}

Axes flipping(const RuleCall& call, const Shape& input) {
  Axes axes;
  for (const int64_t given : call.ints("dims", 1)) {
    const int64_t dim = at::maybe_wrap_dim(given, std::ssize(input));
    const int64_t size = input[dim];
    Axis& axis = axes.emplace_back(
        axis_of(dim, size, size, [size](int64_t at) { return Taps{{size - 1 - at}}; }));
    axis.inputs_of = axis.outputs_of = [size](Range range) {
      return Range{size - range.end, size - range.begin};
    };
  }
  return axes;
}

/// From the call's first tensor to its result. Empty if torch would refuse the call.
Axes axes_of(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  const Shape input = self.defined() ? Shape(self.sizes()) : call["input_size"].toDimVector();
  const bool flips = call.name() == "flip";
  if (std::ssize(input) <= (flips ? 0 : rank_of(call)) || std::ranges::min(input) < 1) return {};
  Axes axes = flips                        ? flipping(call, input)
              : is_named(call, "upsample") ? upsampling(call, input)
              : is_named(call, "adaptive") ? adaptive_pooling(call, input)
              : is_named(call, "pool")     ? average_pooling(call, input)
                                           : padding(call, input);
  for (Axis& axis : axes) {
    if (axis.outputs < 1 || axis.inputs > kWidestWindow * axis.outputs) return {};
    if (call.is_backward()) axis = transpose_of(axis);
  }
  return axes;
}

}  // namespace

Demand resampling_demand(const RuleCall& call) {
  Shape sizes(call.tensor(0).sizes());
  for (const Axis& axis : axes_of(call)) sizes[axis.dim] = axis.outputs;
  return {bytes_of(sizes, call.tensor(0))};
}

Results resampling(const RuleCall& call) {
  const at::Tensor source = call.tensor(0);
  const Axes axes = axes_of(call);
  const bool only_picks =
      is_named(call, "nearest") || is_named(call, "pad") || call.name() == "flip";
  if (axes.empty() || !(source.is_floating_point() || only_picks)) return std::nullopt;
  const NodePtr node = resample(node_of(source), axes);
  if (call.name() == "flip") return call.give(node, strides_like(node->sizes, source));
  return call.give(node,
                   is_named(call, "pool3d") ? Shape() : suggested_strides(node->sizes, source));
}

}  // namespace aliquot::tiles
