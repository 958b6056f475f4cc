// Attention between one block of queries and one of keys.
#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// Tensors of [batch, heads, length, width]; there may be fewer heads of keys and values.
struct AttentionBlock {
  /// The result as if there were no other keys; then, with a last dimension of 1, a shift for each
  /// row's scores and the sum of their shifted exponentials. All are in fp32 at least. A row that
  /// sees no key has a result of zeros, and a shift of -inf.
  Tiles forward() const;
  /// Like `forward`, with each row's greatest score as its shift. A fused kernel's is the
  /// log-sum-exp, in which a huge mask swallows the sum.
  Tiles forward_by_heads() const;
  /// The block's shares of the gradients of the query, the key and the value. `output` and `lse`
  /// are over all keys.
  Tiles backward(const at::Tensor& gradient, const at::Tensor& output, const at::Tensor& lse) const;

  /// Whether a block of such tensors runs in a fused kernel, which never holds all its scores.
  static bool is_fused(at::TensorOptions options);

  at::Tensor query = {};
  at::Tensor key = {};
  at::Tensor value = {};
  /// Added to the scores. May be undefined.
  at::Tensor mask = {};
  /// The block is on the diagonal of a causal mask.
  bool causal = false;
  double scale = 1;
};

}  // namespace aliquot::tiles
