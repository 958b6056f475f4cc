// Sums, means, variances, norms and extremes, over any dimensions.
#include <ATen/TensorOperators.h>
#include <ATen/WrapDimUtils.h>

#include <cmath>

#include "tiles/reduce.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

using Transform = std::function<at::Tensor(const at::Tensor&)>;

NodePtr mapped(const NodePtr& node, const Transform& transform) {
  return elementwise({node}, node->type(),
                     [transform](const Tiles& in) { return transform(in[0]); });
}

NodePtr sum_of(const NodePtr& node, Dims dims, const Transform& term) {
  return sums({node}, dims, 1, [term](const Tiles& in) { return Tiles{term(in[0])}; })[0];
}

NodePtr extreme(const NodePtr& node, Dims dims, bool greatest) {
  Reduction reduction = reduction_of({node}, dims, 1, /*scratch=*/1);
  reduction.merge = [greatest](Tiles& totals, const Tiles& others) {
    totals = {greatest ? others[0].maximum(totals[0]) : others[0].minimum(totals[0])};
  };
  reduction.step = merging(reduction, [=](const Box&, const Tiles& in) {
    return Tiles{greatest ? in[0].amax(listed(dims), true) : in[0].amin(listed(dims), true)};
  });
  return reduce(reduction)[0];
}

/// The extremes along `dim`, and the first index of each. NaN beats any number.
std::vector<NodePtr> extreme_with_index(const NodePtr& node, int64_t dim, bool greatest) {
  Reduction reduction = reduction_of({node}, Dims().set(dim), 2, /*scratch=*/1);
  reduction.merge = [greatest](Tiles& totals, const Tiles& others) {
    const auto beats = [&](const at::Tensor& one, const at::Tensor& other) {
      return (greatest ? one > other : one < other)
          .logical_or_(one.isnan().logical_and_(~other.isnan()));
    };
    const at::Tensor wins =
        beats(others[0], totals[0]) | (~beats(totals[0], others[0]) & (others[1] < totals[1]));
    totals = {others[0].where(wins, totals[0]), others[1].where(wins, totals[1])};
  };
  reduction.step =
      merging(reduction, [=, wide = wide_type(node->type())](const Box& box, const Tiles& in) {
        const auto [values, indices] = greatest ? in[0].max(dim, true) : in[0].min(dim, true);
        return Tiles{values.to(wide), (indices + box[dim].begin).to(wide)};
      });
  return reduce(reduction);
}

NodePtr product_over(const NodePtr& node, Dims dims) {
  Reduction reduction = reduction_of({node}, dims, 1, /*scratch=*/1);
  reduction.merge = [](Tiles& totals, const Tiles& others) { totals = {others[0] * totals[0]}; };
  reduction.step = merging(reduction, [dims](const Box&, const Tiles& in) {
    at::Tensor own = in[0].to(wide_type(in[0].scalar_type()));
    for (const int64_t dim : listed(dims)) own = own.prod(dim, true);
    return Tiles{own};
  });
  return reduce(reduction)[0];
}

NodePtr norm_over(const NodePtr& node, Dims dims, double order) {
  const NodePtr size =
      elementwise({node}, math_type(node->type()), [](const Tiles& in) { return in[0].abs(); });
  if (std::isinf(order)) return extreme(size, dims, order > 0);
  if (order == 0)
    return sum_of(size, dims, [](const at::Tensor& x) { return (x != 0).to(x.dtype()); });
  return mapped(sum_of(size, dims, [order](const at::Tensor& x) { return x.pow(order); }),
                [order](const at::Tensor& sum) { return sum.pow(1 / order); });
}

/// For `var`, `std`, `var_mean` and `std_mean`.
std::vector<NodePtr> spread(const RuleCall& call, const NodePtr& node, Dims dims) {
  const c10::IValue& correction = call["correction"];
  const double freedom =
      std::max(0.0, static_cast<double>(count_over(node->sizes, dims)) -
                        (correction.isNone() ? 1 : correction.toScalar().toDouble()));
  // In fp32 the mean of equal numbers may differ from them, and their deviation would not be 0.
  const std::vector<NodePtr> found = moments(cast(node, at::kDouble), dims);
  const bool root = call.name().starts_with("std");
  return {mapped(found[1],
                 [=](const at::Tensor& squares) {
                   return root ? (squares / freedom).sqrt_() : squares / freedom;
                 }),
          found[0]};
}

/// The results with `keepdim`, in a wide type; there may be more than the operator gives.
std::vector<NodePtr> reduced(const RuleCall& call, const NodePtr& node, Dims dims) {
  const std::string_view name = call.name();
  const auto count = static_cast<double>(count_over(node->sizes, dims));
  const bool greatest = name.ends_with("max");
  if (name == "sum") return {sum_of(node, dims, std::identity())};
  if (name == "mean") {
    return {mapped(sum_of(node, dims, std::identity()),
                   [count](const at::Tensor& sum) { return sum / count; })};
  }
  if (name == "aminmax") return {extreme(node, dims, false), extreme(node, dims, true)};
  if (name == "prod") return {product_over(node, dims)};
  if (name == "any" || name == "all") return {extreme(cast(node, at::kBool), dims, name == "any")};
  if (name == "count_nonzero") return {sum_of(cast(node, at::kBool), dims, std::identity())};
  if (name.ends_with("norm")) {
    const c10::IValue& order = name == "norm" ? call["p"] : call["ord"];
    return {norm_over(node, dims, order.isNone() ? 2 : order.toScalar().toDouble())};
  }
  if (name == "logsumexp") {
    const NodePtr floating = c10::isFloatingType(node->type()) ? node : cast(node, at::kDouble);
    return {elementwise(exponentials(floating, dims), at::kDouble,
                        [](const Tiles& in) { return in[0] + in[1].log(); })};
  }
  if (name.starts_with("var") || name.starts_with("std")) return spread(call, node, dims);
  if (name.starts_with("arg")) {
    if (dims.count() == 1) return {extreme_with_index(node, listed(dims)[0], greatest)[1]};
    return {
        extreme_with_index(reshape(node, {c10::multiply_integers(node->sizes)}), 0, greatest)[1]};
  }
  if (call.op.schema().returns().size() == 2)
    return extreme_with_index(node, listed(dims)[0], greatest);
  return {extreme(node, dims, greatest)};
}

}  // namespace

Results reduction(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  const c10::IValue& given = call["dim"];
  const Shape list = given.isInt() ? Shape{given.toInt()} : call.ints("dim", 1);
  // For these two, an empty list means no dimension rather than all.
  const bool of_none =
      given.isList() && list.empty() && (call.name() == "any" || call.name() == "all");
  if (self.numel() == 0 || self.dim() == 0 || self.is_complex() || of_none) return std::nullopt;
  TileKernel kernel(call, {0});
  kernel.set("correction", 0);
  const Tiles small = kernel({miniature(self, 1)});

  Dims dims = list.empty() ? dims_between(0, self.dim()) : Dims();
  for (const int64_t dim : list) dims.set(at::maybe_wrap_dim(dim, self.dim()));
  Shape sizes;
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    if (!dims[dim] || small[0].dim() == self.dim()) sizes.push_back(dims[dim] ? 1 : self.size(dim));
  }
  NodePtr node = node_of(self);
  if (!call["dtype"].isNone()) node = cast(node, call["dtype"].toScalarType());
  const std::vector<NodePtr> nodes = reduced(call, node, dims);
  torch::jit::Stack results;
  for (size_t i = 0; i < small.size(); ++i)
    results.emplace_back(tensor_of(cast(reshape(nodes[i], sizes), small[i].scalar_type())));
  return results;
}

}  // namespace aliquot::tiles
