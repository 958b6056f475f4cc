// Between torch's tensors and nodes. All but `untile` and `workspace_of` need a Session.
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

/// The value that a strided tensor, tiled or not, has now.
NodePtr node_of(const at::Tensor& tensor);
/// A new tensor with the value of `node`: tiled if it is over Session::largest_whole, and otherwise
/// computed now. It is row-major if `strides` is empty.
at::Tensor tensor_of(const NodePtr& node, at::IntArrayRef strides = {});
/// Like `tensor.copy_`, from a node of its shape.
void assign(const at::Tensor& tensor, const NodePtr& node);
/// A node that is cheap to read: `node` itself if it is large, or else its values.
NodePtr settled(const NodePtr& node);

/// If `tensor` is tiled, gives its storage ordinary memory, whatever the budget. All of its views
/// follow.
void untile(const at::Tensor& tensor);

}  // namespace tiles
}  // namespace aliquot
