// Normalisation, in two sweeps: one takes the whole tensor's statistics, and the result is then a
// lazy map of the input. Instance norm reaches here as batch norm.
#include <ATen/TensorOperators.h>

#include "tiles/leaf.h"
#include "tiles/reduce.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

using Wanted = std::array<bool, 3>;

/// Which gradients the call asks for: those of the input, the weight and the bias.
Wanted wanted_by(const RuleCall& call) {
  Wanted wanted{true, true, true};
  if (call["output_mask"].isNone()) return wanted;
  const c10::List<bool> mask = call["output_mask"].toBoolList();
  for (size_t i = 0; i < wanted.size(); ++i) wanted.at(i) = i < mask.size() && mask.get(i);
  return wanted;
}

/// The dtype of the statistics that torch saves for backward.
at::ScalarType saved_type(const at::Tensor& input, std::initializer_list<at::Tensor> parameters) {
  const bool mixed = std::ranges::any_of(parameters, [&](const at::Tensor& each) {
    return each.defined() && each.dtype() != input.dtype();
  });
  return input.is_cpu() && !mixed ? input.scalar_type() : math_type(input.scalar_type());
}

at::Tensor own_copy(const at::Tensor& tensor, at::ScalarType type, at::IntArrayRef sizes) {
  return tensor.reshape(sizes).to(type, false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

/// Values for each channel, or for each sample and channel, in fp64 and shaped to broadcast.
class Channels {
 public:
  explicit Channels(const at::Tensor& input) : input_(input) {}

  at::Tensor of(const at::Tensor& tensor, double otherwise = 0) const {
    Shape sizes(input_.dim(), 1);
    sizes[1] = input_.size(1);
    if (!tensor.defined()) return input_.new_full(sizes, otherwise, at::kDouble);
    TORCH_CHECK(tensor.numel() == sizes[1], "expected a value for each of ", sizes[1],
                " channels, but got ", tensor.numel());
    return own_copy(read(node_of(tensor)), at::kDouble, sizes);
  }

  /// A tensor like the input: `shift` plus each of `nodes` times its factor.
  at::Tensor combine(const std::vector<NodePtr>& nodes, const Tiles& factors,
                     const at::Tensor& shift) const {
    const at::ScalarType math = math_type(input_.scalar_type());
    std::vector<NodePtr> inputs = nodes;
    for (const at::Tensor& factor : factors) inputs.push_back(fixed(factor.to(math)));
    inputs.push_back(fixed(shift.to(math)));
    const auto kernel = [count = nodes.size()](const Tiles& in) {
      at::Tensor result = (in[0] * in[count]).add_(in.back());
      return count > 1 ? result.addcmul_(in[1], in[count + 1]) : result;
    };
    return tensor_of(elementwise(inputs, input_.scalar_type(), kernel),
                     suggested_strides(input_.sizes(), input_));
  }

  /// The sums over `dims` of the gradient, and of that times the input's distance from `mean`.
  Tiles gradient_sums(const NodePtr& gradient, const NodePtr& input, const at::Tensor& mean,
                      Dims dims) const {
    const NodePtr centre = fixed(mean.to(math_type(input_.scalar_type())));
    const auto found = sums({gradient, input, centre}, dims, 2, [](const Tiles& in) {
      return Tiles{in[0], (in[1] - in[2]).mul_(in[0])};
    });
    return {read(found[0]), read(found[1])};
  }

 private:
  at::Tensor input_;
};

const c10::IValue& either(const RuleCall& call, std::string_view name, std::string_view other) {
  return call[name].isNone() ? call[other] : call[name];
}

Results batch_norm_backward(const RuleCall& call, const at::Tensor& input, Dims dims, double eps) {
  const Channels channels(input);
  const bool training = call["train"].isNone() || call["train"].toBool();
  const at::Tensor mean = channels.of(call.tensor(training ? "save_mean" : "running_mean"));
  // cuDNN's `save_var` holds the inverse of the standard deviation too.
  const at::Tensor rstd = training ? channels.of(either(call, "save_invstd", "save_var").toTensor())
                                   : (channels.of(call.tensor("running_var")) + eps).rsqrt();
  const at::Tensor weight = call.tensor("weight");
  const NodePtr gradient = node_of(either(call, "grad_out", "grad_output").toTensor());
  const NodePtr node = node_of(input);
  const Wanted wanted = wanted_by(call);
  const Tiles sums = training || wanted[1] || wanted[2]
                         ? channels.gradient_sums(gradient, node, mean, dims)
                         : Tiles();
  const at::ScalarType type = weight.defined() ? weight.scalar_type() : input.scalar_type();
  torch::jit::Stack results(3, at::Tensor());
  if (wanted[1]) results[1] = own_copy(sums[1] * rstd, type, {-1});
  if (wanted[2]) results[2] = own_copy(sums[0], type, {-1});
  if (!wanted[0]) return results;
  const at::Tensor scale = rstd * channels.of(weight, 1);
  if (!training) {
    results[0] = channels.combine({gradient}, {scale}, channels.of({}));
    return results;
  }
  const auto count = static_cast<double>(count_over(input.sizes(), dims));
  const at::Tensor slope = scale * sums[1] * rstd.square() / -count;
  results[0] =
      channels.combine({gradient, node}, {scale, slope}, -slope * mean - scale * sums[0] / count);
  return results;
}

/// Between values for each sample and channel, and for each sample and group.
struct Groups {
  at::Tensor mean_of(const at::Tensor& by_channel) const {
    return by_channel.reshape({sizes[0], count, -1}).mean(-1);
  }
  at::Tensor spread(const at::Tensor& by_group) const {
    return by_group.to(at::kDouble)
        .reshape({sizes[0], count, 1})
        .expand({-1, -1, sizes[1] / count})
        .reshape(sizes);
  }

  int64_t count;
  /// The input's, with 1 after the channels.
  Shape sizes;
};

Results group_norm_backward(const RuleCall& call, const at::Tensor& input, const Groups& groups) {
  const Channels channels(input);
  const Dims dims = dims_between(2, input.dim());
  const at::Tensor mean = groups.spread(read(call.node("mean")));
  const at::Tensor rstd = groups.spread(read(call.node("rstd")));
  const at::Tensor weight = call.tensor("weight");
  const NodePtr gradient = call.node("grad_out");
  const NodePtr node = node_of(input);
  const Tiles sums = channels.gradient_sums(gradient, node, mean, dims);
  const Wanted wanted = wanted_by(call);
  const at::ScalarType type = weight.defined() ? weight.scalar_type() : input.scalar_type();
  torch::jit::Stack results(3, at::Tensor());
  if (wanted[1]) results[1] = own_copy((sums[1] * rstd).sum(0), type, {-1});
  if (wanted[2]) results[2] = own_copy(sums[0].sum(0), type, {-1});
  if (!wanted[0]) return results;
  const at::Tensor scale = rstd * channels.of(weight, 1);
  const auto mean_in_group = [&](const at::Tensor& sum) {
    return groups.spread(groups.mean_of(scale * sum)) / count_over(input.sizes(), dims);
  };
  const at::Tensor slope = -mean_in_group(sums[1]) * rstd.square();
  results[0] =
      channels.combine({gradient, node}, {scale, slope}, -slope * mean - mean_in_group(sums[0]));
  return results;
}

/// The operands of layer norm, or of RMS norm, which has no mean and no bias.
struct Rows {
  NodePtr input;
  NodePtr weight;
  Dims dims;
  double count;
  bool centred;
};

Results layer_norm_backward(const RuleCall& call, const Rows& rows, at::IntArrayRef normalized) {
  const at::ScalarType math = math_type(rows.input->type());
  const NodePtr gradient = cast(call.node("grad_out"), math);
  const NodePtr rstd = cast(call.node("rstd"), math);
  const NodePtr mean =
      rows.centred ? cast(call.node("mean"), math) : constant({}, rstd->options, 0);
  const NodePtr unit = elementwise({rows.input, mean, rstd}, math,
                                   [](const Tiles& in) { return (in[0] - in[1]).mul_(in[2]); });
  const auto terms = [](const Tiles& in) { return Tiles{in[0] * in[1], in[0]}; };
  const Wanted wanted = wanted_by(call);
  torch::jit::Stack results(call.op.schema().returns().size(), at::Tensor());
  if (wanted[1] || wanted[2]) {
    const auto found = sums({gradient, unit}, dims_between(0, unit->dim()) & ~rows.dims, 2, terms);
    for (size_t i = 1; i < results.size(); ++i) {
      const at::Tensor like = call.tensor(i == 1 ? "weight" : "bias");
      if (wanted.at(i) && like.defined())
        results[i] = tensor_of(cast(reshape(found[i - 1], normalized), like.scalar_type()));
    }
  }
  if (!wanted[0]) return results;
  const NodePtr scaled =
      elementwise({gradient, rows.weight}, math, [](const Tiles& in) { return in[0] * in[1]; });
  const auto found = sums({scaled, unit}, rows.dims, 2, terms);
  const auto kernel = [count = rows.count, centred = rows.centred](const Tiles& in) {
    at::Tensor result = in[0].addcmul(in[1], in[3], -1 / count);
    return (centred ? result.sub_(in[4] / count) : result).mul_(in[2]);
  };
  results[0] = tensor_of(elementwise(
      {scaled, unit, rstd, settled(cast(found[0], math)), settled(cast(found[1], math))},
      rows.input->type(), kernel));
  return results;
}

}  // namespace

Results batch_norm(const RuleCall& call) {
  const at::Tensor input = call.tensor("input");
  if (input.dim() < 2 || input.numel() == 0 || !input.is_floating_point()) return std::nullopt;
  const Dims dims = dims_between(0, input.dim()).reset(1);
  const double eps = either(call, "eps", "epsilon").toDouble();
  if (call.is_backward()) return batch_norm_backward(call, input, dims, eps);

  const Channels channels(input);
  const NodePtr node = node_of(input);
  const at::Tensor running_mean = call.tensor("running_mean");
  const at::Tensor running_var = call.tensor("running_var");
  const bool training = call["training"].toBool();
  at::Tensor mean = channels.of(running_mean);
  at::Tensor variance = channels.of(running_var);
  if (training) {
    const std::vector<NodePtr> found = moments(node, dims);
    const at::Tensor squares = read(found[1]);
    const auto count = static_cast<double>(count_over(input.sizes(), dims));
    const double momentum = either(call, "momentum", "exponential_average_factor").toDouble();
    const auto update = [&](const at::Tensor& running, const at::Tensor& old,
                            const at::Tensor& now) {
      if (running.defined()) assign(running, fixed(old.lerp(now, momentum).view(running.sizes())));
    };
    update(running_mean, mean, read(found[0]));
    update(running_var, variance, squares / (count - 1));
    mean = read(found[0]);
    variance = squares / count;
  }
  const at::Tensor weight = call.tensor("weight");
  const at::Tensor rstd = (variance + eps).rsqrt();
  const at::Tensor scale = rstd * channels.of(weight, 1);
  const at::ScalarType type = saved_type(input, {weight, running_mean});
  torch::jit::Stack results{
      channels.combine({node}, {scale}, channels.of(call.tensor("bias")) - mean * scale),
      own_copy(mean, type, {-1}), own_copy(rstd, type, {-1})};
  // cuDNN's reserve space.
  results.resize(call.op.schema().returns().size(), input.new_empty({0}, at::kByte));
  return results;
}

Results group_norm(const RuleCall& call) {
  const at::Tensor input = call.tensor("input");
  if (input.dim() < 3 || input.numel() == 0 || !input.is_floating_point()) return std::nullopt;
  Groups groups{call["group"].toInt(), Shape(input.sizes().slice(0, 2))};
  groups.sizes.resize(input.dim(), 1);
  if (call.is_backward()) return group_norm_backward(call, input, groups);

  const Channels channels(input);
  const Dims dims = dims_between(2, input.dim());
  const NodePtr node = node_of(input);
  const std::vector<NodePtr> found = moments(node, dims);
  const at::Tensor means = read(found[0]);
  const at::Tensor mean = groups.mean_of(means);
  const at::Tensor variance = groups.mean_of(read(found[1]) / count_over(input.sizes(), dims) +
                                             (means - groups.spread(mean)).square());
  const at::Tensor rstd = (variance + call["eps"].toDouble()).rsqrt();
  const at::Tensor weight = call.tensor("weight");
  const at::Tensor scale = groups.spread(rstd) * channels.of(weight, 1);
  const at::ScalarType type = input.is_cpu() ? saved_type(input, {weight}) : input.scalar_type();
  return {{channels.combine({node}, {scale},
                            channels.of(call.tensor("bias")) - groups.spread(mean) * scale),
           mean.to(type), rstd.to(type)}};
}

Results layer_norm(const RuleCall& call) {
  const at::Tensor input = call.tensor("input");
  const Shape normalized = call["normalized_shape"].toDimVector();
  const int64_t first = input.dim() - std::ssize(normalized);
  if (first < 0 || input.sizes().slice(first) != at::IntArrayRef(normalized) ||
      input.numel() == 0 || !input.is_floating_point()) {
    return std::nullopt;
  }
  for (const at::Tensor& each : {call.tensor("weight"), call.tensor("bias")}) {
    if (each.defined() && each.sizes() != at::IntArrayRef(normalized)) return std::nullopt;
  }
  const at::ScalarType math = math_type(input.scalar_type());
  const auto or_else = [&](const NodePtr& node, int value) {
    return node ? node : constant({}, input.options().dtype(math), value);
  };
  const Rows rows{node_of(input), or_else(call.node("weight"), 1), dims_between(first, input.dim()),
                  static_cast<double>(c10::multiply_integers(normalized)),
                  call.name().find("rms") == std::string_view::npos};
  if (call.is_backward()) return layer_norm_backward(call, rows, normalized);

  const std::vector<NodePtr> found = moments(rows.input, rows.dims);
  const double eps = call["eps"].toOptional<double>().value_or(
      math == at::kDouble ? std::numeric_limits<double>::epsilon()
                          : std::numeric_limits<float>::epsilon());
  const NodePtr rstd = settled(
      elementwise(found, math, [=, count = rows.count, centred = rows.centred](const Tiles& in) {
        return (in[1] / count + eps).add_(in[0].square(), centred ? 0 : 1).rsqrt_();
      }));
  const NodePtr mean = or_else(rows.centred ? settled(cast(found[0], math)) : nullptr, 0);
  const NodePtr output = elementwise(
      {rows.input, mean, rstd, rows.weight, or_else(call.node("bias"), 0)}, input.scalar_type(),
      [](const Tiles& in) { return (in[0] - in[1]).mul_(in[2]).mul_(in[3]).add_(in[4]); });
  if (!rows.centred) return {{tensor_of(output), tensor_of(rstd)}};
  const at::ScalarType type = saved_type(input, {call.tensor("weight")});
  return {{tensor_of(output), tensor_of(cast(mean, type)), tensor_of(cast(rstd, type))}};
}

}  // namespace aliquot::tiles
