// The negative log-likelihood, with which cross-entropy ends. Classes may be cut like any other
// dimension, so a tile of the logits need not hold a whole vocabulary.
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>

#include "tiles/leaf.h"
#include "tiles/reduce.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

/// Each with the input's dimensions, but one class.
struct Targets {
  NodePtr classes;
  /// Of each element's class, or 0 if that is ignored.
  NodePtr weights;
};

Targets targets_of(const RuleCall& call, const at::Tensor& self) {
  Shape sizes(self.sizes());
  sizes[1] = 1;
  const NodePtr classes = cast(reshape(call.node("target"), sizes), at::kLong);
  const at::Tensor given = call.tensor("weight");
  const at::ScalarType type = math_type(self.scalar_type());
  const at::Tensor table = given.defined() ? read(node_of(given)).to(type, false, true) : given;
  return {classes, elementwise({classes}, type,
                               [table, ignored = call["ignore_index"].toInt()](const Tiles& in) {
                                 at::Tensor counts = in[0] != ignored;
                                 if (!table.defined()) return counts;
                                 return table.take(in[0].clamp(0, table.numel() - 1)) * counts;
                               })};
}

/// The index of each target among a tile's `classes`, and whether it is among them and counts.
std::pair<at::Tensor, at::Tensor> find_targets(const at::Tensor& targets, Range classes,
                                               int64_t ignored) {
  const at::Tensor own = targets - classes.begin;
  const at::Tensor index = own.clamp(0, classes.size() - 1);
  return {index, (index == own).logical_and_(targets != ignored)};
}

Results nll_forward(const RuleCall& call, const at::Tensor& self, const Targets& targets) {
  const int64_t ignored = call["ignore_index"].toInt();
  const Dims all = dims_between(0, self.dim());
  const std::vector<NodePtr> totals = sums(
      {targets.weights, targets.classes}, all, 2, [&, classes = self.size(1)](const Tiles& in) {
        const at::Tensor wrong = (in[1] < 0).logical_or_(in[1] >= classes) & (in[1] != ignored);
        return Tiles{in[0], wrong.to(in[0].dtype())};
      });
  TORCH_CHECK_INDEX(read(totals[1]).item<double>() == 0, "A target is out of bounds: there are ",
                    self.size(1), " classes, and ignore_index is ", ignored);
  const at::Tensor total_weight = read(totals[0]).squeeze();

  const int64_t reduction = call["reduction"].toInt();
  const bool each = reduction == at::Reduction::None;
  Reduction picking{
      Shape(self.sizes()), each ? Dims().set(1) : all,
      reading({broadcast(node_of(self), self.sizes()), broadcast(targets.classes, self.sizes()),
               broadcast(targets.weights, self.sizes())}),
      self.options().dtype(at::kDouble)};
  picking.reads.scratch = self.size(1) < 16 ? 2 : 0.25;
  picking.step = [ignored, dims = picking.reduced](Tiles& sum, const Box& box, const Tiles& in) {
    const auto [index, counts] = find_targets(in[1], box[1], ignored);
    add_to(sum, {sum_over((in[0].gather(1, index) * -in[2]).where(counts, 0), dims)});
  };
  const NodePtr losses = reduce(picking)[0];
  if (each) {
    return {{tensor_of(cast(reshape(losses, call.tensor("target").sizes()), self.scalar_type())),
             self.new_zeros({})}};
  }
  const at::Tensor sum = read(losses).squeeze();
  return {
      {(reduction == at::Reduction::Mean ? sum / total_weight : sum).to(self.dtype(), false, true),
       total_weight.to(self.dtype(), false, true)}};
}

Results nll_backward(const RuleCall& call, const at::Tensor& self, const Targets& targets) {
  const int64_t reduction = call["reduction"].toInt();
  NodePtr gradient = call.node("grad_output");
  if (reduction == at::Reduction::None) gradient = reshape(gradient, targets.classes->sizes);
  if (reduction == at::Reduction::Mean)
    gradient = fixed(read(gradient).to(targets.weights->type()) / call.tensor("total_weight"));
  Recipe recipe =
      reading({broadcast(gradient, self.sizes()), broadcast(targets.classes, self.sizes()),
               broadcast(targets.weights, self.sizes())});
  recipe.kernel = [ignored = call["ignore_index"].toInt(), type = self.scalar_type()](
                      const Box& box, const Tiles& in) {
    const auto [index, counts] = find_targets(in[1], box[1], ignored);
    const at::Tensor values = (in[0] * -in[2]).where(counts, 0).to(type);
    return values.new_zeros(sizes_of(box)).scatter_(1, index, values);
  };
  recipe.scratch = self.size(1) < 16 ? 1 : 0;
  return call.give(lazy(self.sizes(), self.options(), std::move(recipe)));
}

}  // namespace

Results nll_loss(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  const at::Tensor weight = call.tensor("weight");
  if (self.dim() < 2 || self.numel() == 0) return std::nullopt;
  Shape expected(self.sizes());
  expected.erase(expected.begin() + 1);
  const at::Tensor target = call.tensor("target");
  TORCH_CHECK(target.sizes() == at::IntArrayRef(expected), "Expected target size ",
              at::IntArrayRef(expected), ", got ", target.sizes());
  TORCH_CHECK(target.scalar_type() == at::kLong || target.scalar_type() == at::kByte,
              "expected scalar type Long but found ", target.scalar_type());
  TORCH_CHECK(!weight.defined() || weight.numel() == self.size(1),
              "weight tensor should be defined either for all ", self.size(1),
              " classes or no classes, but its shape is ", weight.sizes());
  const Targets targets = targets_of(call, self);
  return call.is_backward() ? nll_backward(call, self, targets) : nll_forward(call, self, targets);
}

}  // namespace aliquot::tiles
