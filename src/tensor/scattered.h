// What split weights and split activations have in common.
#pragma once

#include "tensor/geometry.h"
#include "tensor/team.h"

namespace aliquot {

/// A dense tensor of which this rank has a part.
struct Scattered {
  std::shared_ptr<Team> team;
  Strided whole;
  Split split;
  at::Tensor local;

  /// Nothing if `view`, which lies in the whole's storage, cannot stay split.
  std::optional<Window> window(const at::Tensor& view) const;
  /// This rank's part of a view that has a window.
  at::Tensor part(const at::Tensor& view) const;
  /// Collective. The whole's storage as a contiguous tensor, with autograd to `local`.
  at::Tensor collect() const;
};

/// False for a custom Function's node, and for the engine's.
bool is_torchs_own(const Node& node);

/// Follows `tensor`'s history back through views that nothing has hooked, which a part can do
/// without. Gives the first other node, and adds those on the way to `passed`.
NodePtr behind_views(const at::Tensor& tensor, std::vector<NodePtr>* passed = nullptr);

}  // namespace aliquot
