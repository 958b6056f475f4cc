#pragma once

// Stored nodes of which each rank keeps its part; see [Note: context parallelism].

#include "tiles/stored.h"

namespace aliquot::tiles {

/// A box of another rank's part, which has come here or is on its way.
struct Borrowed {
  Box box;
  NodePtr values;
};

class DistributedNode final : public StoredNode {
 public:
  /// `grid` is cut wherever the split is. The tiles of other ranks are never computed or written.
  DistributedNode(at::IntArrayRef sizes, at::TensorOptions options, TileGrid grid, Source source,
                  const Sharding& like);

  /// What lies in other ranks' parts of `box` must have been borrowed.
  at::Tensor compute(const Box& box, const Tiles& tiles) override;
  /// The same on all ranks, so that they cut their sweeps alike.
  Cost cost(const Box& box) const override { return Node::cost(box); }  // NOLINT(*-virtual-call)

  /// `borrowed` is read for as long as it lives.
  void add(const std::shared_ptr<const Borrowed>& borrowed);

 private:
  void read_borrowed(const Box& box, const at::Tensor& into) const;

  std::vector<std::weak_ptr<const Borrowed>> borrowed_;
};

/// The extents of tiles for a sweep of which each rank runs its part.
Shape extents_for_parts(Sweep sweep, const Split& split);
/// Tiles of at most `extents`, each of which lies in one run.
TileGrid grid_for_parts(const Box& box, at::IntArrayRef extents, const Split& split);

/// Collective. Calls `visit` for the tiles of this rank's part of the sweep; without a split, for
/// all of them.
void sweep_own_part(const Sweep& sweep, const Sharding& sharding, const Sweep::Visit& visit);

/// The elements of `node`, with another split or with none.
NodePtr with_split(const NodePtr& node, const std::shared_ptr<ContextGroup>& group, Split split);
/// Collective. The elements of `node`, of which each rank can read its part by `split` by itself.
NodePtr redistributed(const NodePtr& node, const std::shared_ptr<ContextGroup>& group,
                      const Split& split);
/// Collective. The elements of `node`, all of which each rank can read by itself.
NodePtr replicated(const NodePtr& node);
/// Collective. This rank's runs of a split node, end to end, as a node that is this rank's alone.
NodePtr local_part(const NodePtr& node);
/// The inverse of `local_part`, for a tensor, which is copied.
NodePtr from_local_part(const at::Tensor& local, const Sharding& like);

}  // namespace aliquot::tiles
