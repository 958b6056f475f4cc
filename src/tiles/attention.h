#pragma once

// Fused attention, as square blocks of queries and keys whose results are merged as in an online
// softmax.

#include "tiles/attention_blocks.h"
#include "tiles/rule_call.h"

namespace aliquot::tiles {

/// Below this, the log-sum-exp of a row that is all masked is too coarse to merge blocks by.
inline constexpr double kSwallowingScore = -1e3;

/// A block of one of the operands: some samples, and some of its rows.
inline Box block_of(const Node& node, Range samples, Range rows) {
  return {samples, {0, node.sizes[1]}, rows, {0, node.sizes[3]}};
}

/// One call's operands, and the size of its blocks.
struct Attention {
  explicit Attention(const RuleCall& call);

  int64_t block_bytes() const;
  /// The box of the mask for a block.
  Box mask_box(Range of_samples, Range queries, Range keys) const;
  /// Sets a block's mask. False if none of its queries sees any of its keys. Their ranges must
  /// begin together, or not overlap.
  bool mask_block(AttentionBlock& block, Range of_samples, Range queries, Range keys) const;

  NodePtr query;
  NodePtr key;
  NodePtr value;
  NodePtr mask;
  bool causal;
  double scale;
  at::TensorOptions options;
  /// Of a block.
  int64_t samples = query->sizes[0];
  int64_t rows = std::max(query->sizes[2], key->sizes[2]);
};

/// The merged blocks of some queries, in one tensor: the output, and two more columns.
class OnlineSoftmax {
 public:
  /// Goes on with an earlier one's `state`, which it changes.
  explicit OnlineSoftmax(at::Tensor state) : state(std::move(state)) {}
  /// For an output of `sizes`.
  OnlineSoftmax(Shape sizes, at::TensorOptions options);

  /// `block` is from AttentionBlock::forward.
  void add(const Tiles& block) const;
  /// Gives the output, with the log-sum-exp as one more column.
  at::Tensor finish() const;

  const at::Tensor state;
};

// For operands that context-parallel ranks share. Each rank computes for its own queries, while
// blocks of keys and values pass round, as in Ring Attention.

/// The output, with the log-sum-exp as one more column.
NodePtr ring_attention(Attention attention);
/// The gradients of the query, the key and the value. `of_queries` has the output's gradient, the
/// output and the log-sum-exp.
std::vector<NodePtr> ring_attention_backward(Attention attention, std::vector<NodePtr> of_queries);

}  // namespace aliquot::tiles
