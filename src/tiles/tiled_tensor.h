// Between torch's tensors and nodes. Those that make or take a node need a Session.
#pragma once

#include "tiles/views.h"
#include "tiles/workspace.h"

namespace aliquot {

/// What the descriptor of a tiled tensor's storage holds.
struct TiledStorage {
  std::shared_ptr<tiles::Workspace> workspace;
  tiles::Contents contents;
  /// How many operators have read these contents.
  int readers = 0;
};

namespace tiles {

/// Null unless `tensor` is tiled.
std::shared_ptr<Workspace> workspace_of(const at::Tensor& tensor);

/// As `node_of(tensor)` would have it, but for its term.
Sharding sharding_of(const at::Tensor& tensor);
/// Frees what `storage` held, and locks it.
void make_tiled(const c10::Storage& storage, TiledStorage tiled);

/// The value that a strided tensor, tiled or not, has now.
NodePtr node_of(const at::Tensor& tensor);
/// A new tensor with the value of `node`: tiled if it is split or over Session::largest_whole, and
/// otherwise computed now. It is row-major if `strides` is empty.
at::Tensor tensor_of(NodePtr node, at::IntArrayRef strides = {});
/// Like `tensor.copy_`, from a node of its shape.
void assign(const at::Tensor& tensor, const NodePtr& node);
/// A node that is cheap to read: `node` itself if it is large, or else its values.
NodePtr settled(const NodePtr& node);

/// If `tensor` is tiled, gives its storage ordinary memory, whatever the budget. All of its views
/// follow.
void untile(const at::Tensor& tensor);

}  // namespace tiles
}  // namespace aliquot
