#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "internals/arguments.h"
#include "tiles/tiled_tensor.h"

namespace aliquot::tiles {

/// An operator's results. Empty if a rule cannot divide this call, and has changed nothing.
using Results = std::optional<torch::jit::Stack>;

/// The sizes of a tensor that context-parallel ranks share, and how they do.
struct SharedShape {
  Shape sizes;
  Sharding sharding;
};

/// Those of the tensors among `values` that are split.
std::vector<SharedShape> shared_shapes(ConstArguments values);

/// One call of an operator, as its rule sees it. Arguments are found by their names in the schema.
class RuleCall {
 public:
  RuleCall(const c10::OperatorHandle& op, ConstArguments arguments)
      : op(op), arguments(arguments) {}

  /// Like "addmm".
  std::string_view name() const;
  bool is_backward() const { return name().find("_backward") != std::string_view::npos; }

  /// None if the operator has no such argument.
  const c10::IValue& operator[](std::string_view argument) const;
  /// Undefined if it is missing.
  at::Tensor tensor(std::string_view argument) const;
  at::Tensor tensor(size_t position) const;
  /// Null if it is missing.
  NodePtr node(std::string_view argument) const;
  /// A list of `count` numbers, of which one may stand for all. Empty if the list is.
  Shape ints(std::string_view argument, int64_t count) const;
  /// The positions of the defined tensors, outside lists.
  std::vector<size_t> tensor_positions() const;
  /// The argument that the operator writes and returns; undefined if it has none.
  at::Tensor written() const;

  /// The results of an operator that has one: `node` is put in the written argument, or else in a
  /// new tensor. If it has no split, it takes that of an operand of its sizes, or of `outer`.
  Results give(NodePtr node, at::IntArrayRef strides = {}) const;

  const c10::OperatorHandle& op;
  const ConstArguments arguments;
  /// Of the operands of a decomposed operator that has made this call.
  std::span<const SharedShape> outer = {};
};

/// Runs a call's own operator on tiles, and keeps none of the call's other tensors alive.
class TileKernel {
 public:
  /// Tiles take the place of the arguments at `positions`.
  TileKernel(const RuleCall& call, std::vector<size_t> positions);

  /// Changes an argument, if the operator has it.
  void set(std::string_view argument, c10::IValue value);
  /// A tile that the operator would write is copied first.
  Tiles operator()(const Tiles& tiles) const;

 private:
  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  std::vector<size_t> positions_;
};

/// A small tensor of `value`s that is laid out like `tensor`, with at most two elements along each
/// dimension. An operator on such tensors shows its errors, dtypes and layouts.
at::Tensor miniature(const at::Tensor& tensor, const at::Scalar& value);

/// The shape of the largest tensor among `values`, or `largest` if none is larger.
Shape largest_shape(ConstArguments values, Shape largest = {});

/// What an operator would allocate if it ran whole, as far as its arguments show.
struct Demand {
  int64_t result = 0;
  int64_t scratch = 0;
};

inline int64_t bytes_of(at::IntArrayRef sizes, const at::Tensor& like) {
  return c10::multiply_integers(sizes) * like.element_size();
}

}  // namespace aliquot::tiles
