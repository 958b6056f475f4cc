// What sharded weights and sharded activations have in common.
#pragma once

#include "tensor/geometry.h"
#include "tensor/tp_group.h"

namespace aliquot {

/// Like a DTensor: the geometry of a dense full tensor, its sharding, and the local shard.
struct ShardedTensor {
  std::shared_ptr<TensorParallelGroup> tp_group;
  Geometry whole;
  Split split;
  at::Tensor local;

  /// How `view`, which lies in the full tensor's storage, is sharded. Nothing if it cannot stay so.
  std::optional<Window> window(const at::Tensor& view) const;
  /// The local shard of a view that has a `window`.
  at::Tensor part(const at::Tensor& view) const;
  /// Collective. All-gathers the full storage as a contiguous tensor with no autograd history.
  at::Tensor collect() const;
};

/// Whether `node` is one of torch's generated nodes, and not a custom Function's or the engine's.
bool is_torchs_own(const Node& node);

/// Follows `tensor`'s history back through views that nothing has hooked, which a local shard can
/// bypass. Gives the first other node, and adds those on the way to `passed`.
NodePtr behind_views(const at::Tensor& tensor, std::vector<NodePtr>* passed = nullptr);

}  // namespace aliquot
