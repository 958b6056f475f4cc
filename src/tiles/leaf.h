// Ordinary tensors as nodes. A lazy node may read its inputs long after its operator has returned,
// and must then still see the values that they had.
#pragma once

#include "internals/storage.h"
#include "tiles/node.h"

namespace aliquot::tiles {

/// A node for an operand. If it outlasts the session, a tensor of up to `tile_bytes` is copied to
/// pages then. A weight or a larger tensor is copied only before it is written.
NodePtr leaf(const at::Tensor& tensor);
/// A node for a tensor that nothing will write.
NodePtr fixed(const at::Tensor& tensor);

/// The model that `tensor` is a tiled weight of, or a view of one; see Residency::is_tiled.
std::shared_ptr<ShardedParams> owner_if_tiled(const at::Tensor& tensor);

/// Whether reading `node` takes no memory: it is a leaf, or a view of one.
bool is_in_memory(const NodePtr& node);
/// Whether `node` is a leaf for a prepared model's weight.
bool is_weight(const Node& node);

/// The last thing that an operator's session does; see `leaf`.
void keep_leaves();
/// Quick, and needs no session: whether any node still reads a tensor of the program's.
bool any_leaves();
/// Copies the tensors that nodes still read and for which `will_change` holds. Needs no session.
void preserve_leaves(const std::function<bool(const at::Tensor&)>& will_change);

}  // namespace aliquot::tiles
