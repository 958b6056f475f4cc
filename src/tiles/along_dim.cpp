// Operators that work on each row along one dimension.
#include <ATen/TensorOperators.h>
#include <ATen/WrapDimUtils.h>

#include "base/error.h"
#include "tiles/reduce.h"
#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/stored.h"

namespace aliquot::tiles {
namespace {

/// A softmax takes whole rows only if this many fit a tile, with all that they are computed from.
/// Fewer would make poor matmuls of a language model's head.
constexpr int64_t kFewestRows = 32;
/// Torch's softmax over the last dimension is quick from this length on.
constexpr int64_t kShortestFastRow = 16;

bool rows_fit(const NodePtr& node, int64_t dim) {
  Box box = box_of(node->sizes);
  int64_t rows = kFewestRows;
  for (int64_t other = node->dim() - 1; other >= 0; --other) {
    if (other == dim) continue;
    box[other].end = std::min(box[other].end, rows);
    rows = ceil_div(rows, box[other].end);
  }
  const Evaluation evaluation({{node, box}});
  const int64_t bytes = evaluation.working_bytes() + evaluation.read_bytes() + 3 * node->bytes(box);
  return node->sizes[dim] <= kFewestRows || bytes <= Session::workspace().working_bytes() / 2;
}

Recipe reading_rows(const std::vector<NodePtr>& nodes, at::IntArrayRef sizes, int64_t dim) {
  Recipe recipe = broadcasting(nodes, sizes, Dims().set(dim));
  recipe.whole.set(dim);
  recipe.scratch = 0.5;
  return recipe;
}

NodePtr softmax_in_two_sweeps(const RuleCall& call, const NodePtr& self, Dims dims,
                              at::ScalarType type) {
  const std::vector<NodePtr> found = exponentials(self, dims);
  const at::ScalarType math = math_type(type);
  const bool logarithm = call.name() == "_log_softmax";
  const bool safe = call.name() == "_safe_softmax";
  // One score of +inf makes its whole row NaN.
  const NodePtr sum = elementwise(
      {found[1]}, math, [](const Tiles& in) { return in[0].masked_fill(in[0].isinf(), NAN); });
  return elementwise({self, settled(cast(found[0], math)), settled(sum)}, type,
                     [=](const Tiles& in) {
                       at::Tensor shifted = in[0] - in[1];
                       if (logarithm) return shifted.sub_(in[2].log());
                       return shifted.exp_().div_(safe ? in[2].masked_fill(in[2] == 0, 1) : in[2]);
                     });
}

NodePtr softmax_backward_in_two_sweeps(const RuleCall& call, const std::vector<NodePtr>& nodes,
                                       Dims dims, at::ScalarType type) {
  const at::ScalarType math = math_type(type);
  const bool logarithm = call.name().starts_with("_log");
  const NodePtr sum = logarithm ? sums({nodes[0]}, dims, 1, std::identity())[0]
                                : sums(nodes, dims, 1, [math](const Tiles& in) {
                                    return Tiles{in[0].to(math) * in[1]};
                                  })[0];
  return elementwise({nodes[0], nodes[1], settled(cast(sum, math))}, type, [=](const Tiles& in) {
    return logarithm ? in[0].to(math).addcmul(in[1].to(math).exp(), in[2], -1)
                     : (in[0] - in[2]).mul_(in[1]);
  });
}

}  // namespace

Results along_dim(const RuleCall& call) {
  const std::vector<size_t> positions = call.tensor_positions();
  // A gather's result has the shape of its index.
  const at::Tensor like =
      call.name() == "gather" ? call.tensor("index") : call.tensor(positions[0]);
  if (like.dim() == 0 || like.numel() == 0) return std::nullopt;
  const int64_t dim = at::maybe_wrap_dim(call["dim"].toInt(), like.dim());
  int64_t row_bytes = 0;
  for (const size_t position : positions) {
    const at::Tensor tensor = call.tensor(position);
    if (tensor.dim() != like.dim()) return std::nullopt;
    for (int64_t other = 0; other < like.dim(); ++other) {
      if (other != dim && tensor.size(other) != like.size(other)) return std::nullopt;
    }
    row_bytes += tensor.size(dim) * tensor.element_size();
  }
  if (row_bytes > Session::workspace().working_bytes()) return along_long_row(call);

  const TileKernel kernel(call, positions);
  std::vector<NodePtr> nodes;
  Tiles rows;
  for (const size_t position : positions) {
    const at::Tensor tensor = call.tensor(position);
    Shape row(tensor.dim(), 1);
    row[dim] = tensor.size(dim);
    rows.push_back(tensor.new_zeros(row));
    nodes.push_back(node_of(tensor));
  }
  const Tiles of_a_row = kernel(rows);
  torch::jit::Stack results;
  for (size_t i = 0; i < of_a_row.size(); ++i) {
    Shape sizes(like.sizes());
    sizes[dim] = of_a_row[i].size(dim);
    Recipe recipe = reading_rows(nodes, sizes, dim);
    recipe.kernel = [kernel, i](const Box&, const Tiles& tiles) { return kernel(tiles)[i]; };
    const NodePtr result = lazy(sizes, of_a_row[i].options(), std::move(recipe));
    // A row of an ordinary tensor must be read whole before any of it is written.
    if (const at::Tensor target = call.written(); target.defined())
      return call.give(workspace_of(target) ? result : snapshot(result));
    const bool keeps_layout = call.name() == "glu" || call.name() == "sort";
    results.emplace_back(tensor_of(result, keeps_layout ? strides_like(sizes, like) : Shape()));
  }
  return results;
}

Results softmax(const RuleCall& call) {
  const std::vector<size_t> positions = call.tensor_positions();
  std::vector<NodePtr> nodes;
  Tiles miniatures;
  for (const size_t position : positions) {
    nodes.push_back(node_of(call.tensor(position)));
    miniatures.push_back(miniature(call.tensor(position), 0));
  }
  const NodePtr self = nodes.back();
  if (self->dim() == 0 || self->bytes() == 0) return std::nullopt;
  const int64_t dim = at::maybe_wrap_dim(call["dim"].toInt(), self->dim());
  const TileKernel kernel(call, positions);
  const at::ScalarType type = kernel(miniatures)[0].scalar_type();
  const auto is_cut = [dim](const NodePtr& node) {
    return node->sharding.is_split() && node->sharding.split.dim == dim;
  };
  if (std::ranges::any_of(nodes, is_cut) || !rows_fit(self, dim)) {
    return call.give(call.is_backward()
                         ? softmax_backward_in_two_sweeps(call, nodes, Dims().set(dim), type)
                         : softmax_in_two_sweeps(call, self, Dims().set(dim), type));
  }
  TileKernel on_last_dim = kernel;
  on_last_dim.set("dim", int64_t{-1});
  Recipe recipe = reading_rows(nodes, self->sizes, dim);
  recipe.kernel = [=](const Box& box, Tiles tiles) {
    if (tiles.back().stride(dim) != 1 || box[dim].size() < kShortestFastRow)
      return kernel(tiles)[0];
    for (at::Tensor& tile : tiles) tile = tile.movedim(dim, -1);
    return on_last_dim(tiles)[0].movedim(-1, dim);
  };
  return call.give(lazy(self->sizes, self->options.dtype(type), std::move(recipe)));
}

}  // namespace aliquot::tiles
