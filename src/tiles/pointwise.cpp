// Operators whose every element depends on the same element of their broadcast operands.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/Reduction.h>

#include "internals/tensors.h"
#include "tiles/reduce.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

/// A call whose operands have become nodes.
struct Pointwise {
  explicit Pointwise(const RuleCall& call)
      : kernel(call, positions_in(call)), adds(call.name() == "add" || call.name() == "add_") {
    for (const size_t position : positions_in(call)) {
      const at::Tensor tensor = call.tensor(position);
      // An `out=` of other sizes is resized, not broadcast.
      if (!call.op.schema().arguments()[position].is_out())
        sizes = at::infer_size_dimvector(sizes, tensor.sizes());
      nodes.push_back(node_of(tensor));
      miniatures.push_back(miniature(tensor, 1));
    }
  }

  /// Python's numbers stay in the call, as they take no part in type promotion. So does the
  /// empty buffer of an accelerator's log_sigmoid.
  static std::vector<size_t> positions_in(const RuleCall& call) {
    std::vector<size_t> positions = call.tensor_positions();
    std::erase_if(positions, [&](size_t each) {
      const bool is_buffer = call.op.schema().arguments()[each].name() == "buffer";
      return is_wrapped_number(call.tensor(each)) || (is_buffer && call.tensor(each).numel() == 0);
    });
    return positions;
  }

  /// The result of that index, of which `small` is the miniature.
  NodePtr result(size_t index, const at::Tensor& small) const {
    Recipe recipe = broadcasting(nodes, sizes);
    recipe.kernel = [kernel = kernel, index](const Box&, const Tiles& tiles) {
      return kernel(tiles)[index];
    };
    NodePtr node = lazy(sizes, small.options(), std::move(recipe));
    // As when a weight is used twice.
    if (adds && nodes.size() == 2 && nodes[0]->sharding.term && nodes[1]->sharding.term) {
      node->sharding.term =
          elementwise({nodes[0]->sharding.term, nodes[1]->sharding.term}, node->type(),
                      [kernel = kernel](const Tiles& in) { return kernel(in)[0]; });
    }
    return node;
  }

  TileKernel kernel;
  bool adds;
  Shape sizes;
  std::vector<NodePtr> nodes;
  Tiles miniatures;
};

}  // namespace

Demand broadcast_demand(const RuleCall& call) {
  Shape sizes;
  const c10::IValue& dtype = call["dtype"];
  size_t element = dtype.isNone() ? 1 : c10::elementSize(dtype.toScalarType());
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    if (tensor.dim() == 0) return;
    if (tensor.dim() > std::ssize(sizes))
      sizes.insert(sizes.begin(), tensor.dim() - sizes.size(), 1);
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      int64_t& size = sizes[sizes.size() - tensor.dim() + dim];
      if (size == 1) size = tensor.size(dim);
    }
    element = std::max(element, tensor.itemsize());
  });
  // An ordinary tensor that is written in place takes no more memory.
  return {call.written().defined() ? 0
                                   : c10::multiply_integers(sizes) * static_cast<int64_t>(element)};
}

Results pointwise(const RuleCall& call) {
  const at::Tensor target = call.written();
  const Pointwise operands(call);
  if (target.defined()) {
    if (target.sizes() != operands.sizes || call.op.schema().returns().size() != 1)
      return std::nullopt;
    at::assert_no_internal_overlap(target);
  }
  const Tiles small = operands.kernel(operands.miniatures);
  if (target.defined()) return call.give(operands.result(0, small[0]));
  torch::jit::Stack results;
  for (size_t i = 0; i < small.size(); ++i) {
    // An accelerator's log_sigmoid has an empty buffer among its results.
    results.emplace_back(
        small[i].numel() == 0 && c10::multiply_integers(operands.sizes) > 0
            ? small[i]
            : tensor_of(operands.result(i, small[i]), strides_like(operands.sizes, small[i])));
  }
  return results;
}

Results pointwise_loss(const RuleCall& call) {
  Pointwise operands(call);
  if (c10::multiply_integers(operands.sizes) == 0) return std::nullopt;
  const int64_t reduction = call["reduction"].toInt();
  const double count = reduction == at::Reduction::Mean
                           ? static_cast<double>(c10::multiply_integers(operands.sizes))
                           : 1;
  operands.kernel.set("reduction", int64_t{at::Reduction::None});
  if (call.is_backward()) {
    operands.nodes[0] = elementwise({operands.nodes[0]}, operands.nodes[0]->type(),
                                    [count](const Tiles& in) { return in[0] / count; });
    operands.nodes[0] = expand(operands.nodes[0], operands.sizes);
    operands.miniatures[0] = operands.miniatures[0].expand_as(operands.miniatures[1]);
  }
  const at::Tensor small = operands.kernel(operands.miniatures)[0];
  const NodePtr each = operands.result(0, small);
  if (call.is_backward() || reduction == at::Reduction::None)
    return call.give(each, strides_like(operands.sizes, small));
  const NodePtr sum = sums({each}, dims_between(0, each->dim()), 1, std::identity())[0];
  return call.give(elementwise({reshape(sum, {})}, each->type(),
                               [count](const Tiles& in) { return in[0] / count; }));
}

Results equal(const RuleCall& call) {
  const NodePtr self = call.node("self");
  const NodePtr other = call.node("other");
  bool same = self->sizes == other->sizes;
  const Sweep sweep{box_of(self->sizes), [&](const Box& box) {
                      return Regions{{self, box}, {other, box}};
                    }};
  if (same) sweep.run([&](const Box&, const Tiles& in) { same = same && in[0].equal(in[1]); });
  return {{same}};
}

Results triangle(const RuleCall& call) {
  const NodePtr self = call.node("self");
  if (self->dim() < 2) return std::nullopt;
  Recipe recipe = reading({broadcast(self, self->sizes)});
  recipe.kernel = [lower = call.name().starts_with("tril"), diagonal = call["diagonal"].toInt()](
                      const Box& box, const Tiles& tiles) {
    const int64_t own = diagonal + box[box.size() - 2].begin - box.back().begin;
    return lower ? tiles[0].tril(own) : tiles[0].triu(own);
  };
  return call.give(lazy(self->sizes, self->options, std::move(recipe)));
}

}  // namespace aliquot::tiles
