// [Note: tiled tensors]
// A tensor that is too large for the budget keeps its shape and strides over a locked storage,
// whose descriptor holds a *node*: an immutable value from which any box of elements can be read.
//
//   a lazy node      computes a box from boxes of its inputs, each time that it is read
//   a stored node    computes each tile once, and keeps it as *pages*, in memory or in a tier
//   a leaf           is an ordinary tensor, such as an input or a weight
//
// An operator's rule (rules.h) only builds nodes, and an in-place operator gives its storage a new
// node. Work is done when a small result is wanted, such as a loss, a norm's statistics or a
// weight's gradient: a *sweep* then reads the inputs tile by tile.
//
// Which boxes are computed depends on shapes and on `tile_bytes` alone, and never on what happens
// to be in memory. That is why reruns give the same bits.
#pragma once

#include <functional>
#include <memory>

#include <optional>
#include "tiles/sharding.h"

namespace aliquot::tiles {

class Node;
using NodePtr = std::shared_ptr<Node>;
using Tiles = std::vector<at::Tensor>;

/// A box of a node's elements.
struct Region {
  NodePtr node;
  Box box;
};
using Regions = std::vector<Region>;

/// What it takes to compute one box of a node, beside reading its regions.
struct Cost {
  /// Of the result.
  int64_t bytes = 0;
  int64_t scratch = 0;
  /// Time, as the bytes that a copy would move meanwhile.
  double work = 0;
  /// The result is a view of the tiles that it was given.
  bool is_view = false;
};

/// Used under a `Session`, and may be destroyed anywhere.
class Node {
 public:
  Node(at::IntArrayRef sizes, at::TensorOptions options);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  virtual ~Node() = default;

  /// The box that is computed when `box` is wanted.
  virtual Box widen(const Box& box) const { return box; }
  /// What `compute` must be given.
  virtual Regions regions(const Box& /*box*/) const { return {}; }
  /// The elements in a widened box. Nobody writes to `tiles`, or to the result.
  virtual at::Tensor compute(const Box& box, const Tiles& tiles) = 0;
  virtual Cost cost(const Box& box) const;
  /// Starts to read from a tier what `compute` will need.
  virtual void prefetch(const Box& /*box*/) {}

  int64_t dim() const { return std::ssize(sizes); }
  at::ScalarType type() const { return c10::typeMetaToScalarType(options.dtype()); }
  int64_t bytes(const Box& box) const;
  int64_t bytes() const { return bytes(box_of(sizes)); }

  const Shape sizes;
  /// Its dtype and device.
  const at::TensorOptions options;
  /// Greater than that of any node that it reads.
  const int64_t number;
  /// The operator that made it and the module that was running, for messages.
  const std::shared_ptr<const std::string> origin;
  /// Set by whatever makes the node.
  Sharding sharding;
};

/// How to compute any box of a lazy node.
struct Recipe {
  std::vector<NodePtr> inputs = {};
  /// Of `inputs`. Null if there are none.
  std::function<Regions(const Box&)> regions = nullptr;
  std::function<at::Tensor(const Box&, const Tiles&)> kernel = nullptr;
  /// The dimensions of which the kernel gives all or nothing.
  Dims whole = {};
  /// The kernel's scratch space, in multiples of what it reads and writes.
  double scratch = 0;
  /// Floating-point operations for each element, if it is a matmul or a convolution.
  double flops = 0;
  bool is_view = false;
  /// More scratch space, in multiples of what it writes.
  double unfolding = 0;
  /// For the first of `inputs`; see Input::follows.
  std::vector<Shape> follows = {};
  /// Unless it is set, it is inferred from the inputs'.
  std::optional<Sharding> sharding = std::nullopt;
};

class LazyNode final : public Node {
 public:
  LazyNode(at::IntArrayRef sizes, at::TensorOptions options, Recipe given);

  Box widen(const Box& box) const override;
  Regions regions(const Box& box) const override;
  at::Tensor compute(const Box& box, const Tiles& tiles) override;
  Cost cost(const Box& box) const override;

  const Recipe recipe;
};

NodePtr lazy(at::IntArrayRef sizes, at::TensorOptions options, Recipe recipe);

/// An input whose dimensions follow those of a result, as the indices of an einsum do.
struct Input {
  static constexpr int64_t kAll = -1;

  NodePtr node;
  /// For each of its dimensions: the result's that it follows, or kAll if all of it is read.
  Shape follows;
};

/// Aligns `node` with the last dimensions of a result of `sizes`, as broadcasting does. All of it
/// is read along the result's dimensions in `whole`.
Input broadcast(NodePtr node, at::IntArrayRef sizes, Dims whole = {});
/// A recipe that reads `inputs`, and still needs its kernel.
Recipe reading(std::vector<Input> inputs);
/// The same for `nodes` that are each broadcast to `sizes`.
Recipe broadcasting(const std::vector<NodePtr>& nodes, at::IntArrayRef sizes, Dims whole = {});
/// The sizes that `nodes` broadcast to.
Shape broadcast_sizes(const std::vector<NodePtr>& nodes);

/// Applies `kernel` to the broadcast tiles of `inputs`, and casts what it gives to `type`.
NodePtr elementwise(const std::vector<NodePtr>& inputs, at::ScalarType type,
                    std::function<at::Tensor(const Tiles&)> kernel);
NodePtr cast(const NodePtr& node, at::ScalarType type);
NodePtr on_device(const NodePtr& node, at::Device device);
NodePtr constant(at::IntArrayRef sizes, at::TensorOptions options, const at::Scalar& value);

/// Calls `visit` once for `node` and for each node that is read through lazy ones to compute it.
void for_each_upstream(const NodePtr& node, const std::function<void(const NodePtr&)>& visit);

/// fp32 for half precision, and otherwise `type`.
at::ScalarType math_type(at::ScalarType type);

}  // namespace aliquot::tiles
