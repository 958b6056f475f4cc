// Matrix products. Any of the batch, the rows, the columns and the inner dimension may be cut.
#include <ATen/ExpandUtils.h>

#include "tiles/distributed.h"
#include "tiles/joins.h"
#include "tiles/reduce.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

/// The positions of the two factors, which are the last tensors.
std::pair<at::Tensor, at::Tensor> factors_of(const RuleCall& call) {
  const size_t first = call["beta"].isNone() ? 0 : 1;
  return {call.tensor(first), call.tensor(first + 1)};
}

/// The kernel scales its wide sums, which may not fit fp16 before that.
at::Tensor scaled_product(const Tiles& in, const at::Scalar& alpha) {
  if (alpha.equal(1)) return in[0].matmul(in[1]);
  const at::Tensor none = in[0].new_zeros({});
  return in[0].dim() == 2 ? none.addmm(in[0], in[1], 0, alpha)
                          : none.baddbmm(in[0], in[1], 0, alpha);
}

NodePtr multiplied(const NodePtr& left, const NodePtr& right, const at::Scalar& alpha = 1) {
  const bool batched = left->dim() == 3;
  const int64_t inner = left->dim();
  Shape sizes = left->sizes;
  sizes.back() = right->sizes.back();
  const auto reading_factors = [&](const std::vector<NodePtr>& factors, int64_t along) {
    return reading({{factors[0], batched ? Shape{0, 1, along} : Shape{0, along}},
                    {factors[1], batched ? Shape{0, along, 2} : Shape{along, 1}}});
  };

  // A CPU multiplies half precision in fp32 anyway, and its partial sums then lose nothing.
  const at::ScalarType type = math_type(left->type());
  Reduction in_parts{sizes, Dims().set(inner), reading_factors({left, right}, inner),
                     left->options.dtype(type)};
  in_parts.domain.push_back(left->sizes.back());
  in_parts.reads.scratch = type == left->type() ? 0 : 2;
  in_parts.step = [type, alpha](Tiles& totals, const Box&, Tiles in) {
    if (in[0].is_cpu()) in = {in[0].to(type), in[1].to(type)};
    if (totals.empty()) return totals.push_back(scaled_product(in, alpha).to(type).unsqueeze(-1));
    at::Tensor total = totals[0].squeeze(-1);
    if (in[0].scalar_type() != type) {
      total += scaled_product(in, alpha);
    } else {
      total.dim() == 2 ? total.addmm_(in[0], in[1], 1, alpha)
                       : total.baddbmm_(in[0], in[1], 1, alpha);
    }
  };
  const Split shared = infer_sharding(in_parts.domain, in_parts.reads).split;
  if ((!shared.is_whole() && shared.dim == inner) ||
      extents_for_parts(in_parts.sweep(), shared).back() < left->sizes.back())
    return cast(reshape(reduce(in_parts)[0], sizes), left->type());

  return product({left, right}, [&](const std::vector<NodePtr>& factors) {
    Recipe recipe = reading_factors(factors, Input::kAll);
    recipe.kernel = [alpha](const Box&, const Tiles& in) { return scaled_product(in, alpha); };
    recipe.flops = 2 * static_cast<double>(left->sizes.back());
    recipe.scratch = in_parts.reads.scratch;
    return lazy(sizes, left->options, std::move(recipe));
  });
}

}  // namespace

Demand grouped_matmul_demand(const RuleCall& call) {
  const auto [left, right] = factors_of(call);
  const at::Tensor ends = call.tensor("offs");
  if (left.dim() != 2 || !ends.defined()) return {};
  return {bytes_of({right.dim() == 2 ? ends.numel() : 1, left.size(0), right.size(-1)}, left)};
}

// Experts' groups divide the rows of the left factor; or, for their weights' gradient, the inner
// dimension.
Results grouped_matmul(const RuleCall& call) {
  const auto [left, right] = factors_of(call);
  const at::Tensor offsets = call.tensor("offs");
  const bool by_rows = right.dim() == 3;
  if (left.dim() != 2 || right.dim() < 2 || !offsets.defined() || call.tensor("bias").defined() ||
      left.size(1) != right.size(-2) || left.dtype() != right.dtype() || left.numel() == 0 ||
      (by_rows && right.size(0) != offsets.numel())) {
    return std::nullopt;
  }
  const NodePtr first = node_of(left);
  const NodePtr second = node_of(right);
  const at::Tensor ends = read(node_of(offsets)).to(at::kCPU, at::kLong);
  const int64_t columns = right.size(-1);
  const Range all{0, left.size(by_rows ? 0 : 1)};
  std::vector<NodePtr> parts;
  Range group;
  for (int64_t i = 0; i < ends.numel(); ++i) {
    group = intersect({group.end, ends[i].item<int64_t>()}, all);
    if (by_rows && !group.empty()) {
      const NodePtr expert = reshape(narrow(second, 0, {i, i + 1}), {right.size(1), columns});
      parts.push_back(multiplied(narrow(first, 0, group), expert));
    } else if (!by_rows) {
      const Shape sizes{1, left.size(0), columns};
      parts.push_back(
          group.empty()
              ? constant(sizes, left.options(), 0)
              : reshape(multiplied(narrow(first, 1, group), narrow(second, 0, group)), sizes));
    }
  }
  if (by_rows && group.end < all.end)
    parts.push_back(constant({all.end - group.end, columns}, left.options(), 0));
  const auto type = call["out_dtype"].toOptional<at::ScalarType>().value_or(left.scalar_type());
  return call.give(cast(concatenate(parts, 0), type));
}

Demand matmul_demand(const RuleCall& call) {
  const auto [left, right] = factors_of(call);
  if (left.numel() == 0 || left.dim() == 0 || right.dim() < 2) return {};
  return {bytes_of({left.numel() / left.size(-1), right.size(-1)}, left)};
}

Results matmul(const RuleCall& call) {
  const auto [left, right] = factors_of(call);
  const std::vector<size_t> positions = call.tensor_positions();
  Tiles miniatures;
  for (const size_t position : positions) miniatures.push_back(miniature(call.tensor(position), 0));
  const at::Tensor small = TileKernel(call, positions)(miniatures)[0];
  if (left.numel() == 0 || right.numel() == 0 || small.dtype() != left.dtype()) return std::nullopt;
  TORCH_CHECK(left.size(-1) == right.size(std::max<int64_t>(right.dim() - 2, 0)) &&
                  (left.dim() < 3 || left.size(0) == right.size(0)),
              "mat1 and mat2 shapes cannot be multiplied (", left.sizes(), " and ", right.sizes(),
              ")");

  // A vector is a row on the left, and a column on the right.
  NodePtr result =
      multiplied(left.dim() == 1 ? reshape(node_of(left), {1, left.size(0)}) : node_of(left),
                 right.dim() == 1 ? reshape(node_of(right), {right.size(0), 1}) : node_of(right),
                 call["alpha"].toOptional<at::Scalar>().value_or(1));
  if (right.dim() == 1) result = reshape(result, left.sizes().slice(0, left.dim() - 1));
  if (call["beta"].isNone()) return call.give(result);
  const auto add = [beta = call["beta"].toScalar()](const Tiles& in) {
    return beta.equal(0) ? in[0] : in[0].add(in[1], beta);
  };
  if (!at::is_expandable_to(call.tensor(0).sizes(), result->sizes)) return std::nullopt;
  return call.give(elementwise({result, call.node("self")}, result->type(), add));
}

}  // namespace aliquot::tiles
