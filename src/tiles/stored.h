#pragma once

#include "tiles/sweep.h"
#include "tiles/workspace.h"

namespace aliquot::tiles {

/// A node that keeps its elements, in pages. A tile is computed when it is first read, so the sweep
/// that takes a norm's sums also writes the convolution before it.
///
/// Once all tiles exist it lets go of its inputs, unless there is no tier: its pages may then be
/// dropped, and are computed again.
class StoredNode : public Node {
 public:
  /// How to compute a tile of the grid.
  struct Source {
    std::vector<NodePtr> inputs = {};
    std::function<at::Tensor(const Box&)> fill = nullptr;
    /// What `fill` reads, if that is one evaluation.
    std::function<Regions(const Box&)> regions = nullptr;
    /// What it has borrowed from other ranks.
    std::shared_ptr<void> loan = nullptr;
  };

  /// With no `fill`, each tile must be written before it is read.
  StoredNode(at::IntArrayRef sizes, at::TensorOptions options, TileGrid grid, Source source)
      : StoredNode(sizes, options, std::move(grid), std::move(source), {box_of(sizes)}) {}
  ~StoredNode() override;

  at::Tensor compute(const Box& box, const Tiles& tiles) override;
  Cost cost(const Box& box) const override;
  void prefetch(const Box& box) override;

  /// Sets the elements of one of the grid's tiles.
  void write(const Box& tile, const at::Tensor& values);
  /// Computes now the tiles of the stored nodes that this one reads. Called as a node is given to
  /// the program, it keeps a read from setting off a chain of computations.
  void complete_inputs();
  /// Computes all tiles that have never been.
  void complete();
  /// The same, and lets go of the inputs for good.
  void seal();

 protected:
  /// Only the tiles in `parts` are ever computed or written.
  StoredNode(at::IntArrayRef sizes, at::TensorOptions options, TileGrid grid, Source source,
             const std::vector<Box>& parts);

 private:
  void fill(int64_t tile);
  at::Tensor page(int64_t index);

  std::shared_ptr<Workspace> workspace_;
  TileGrid grid_;
  TileGrid page_grid_;
  std::vector<PagePtr> pages_;
  Source source_;
  /// The size of its parts, and their tiles.
  int64_t own_bytes_ = 0;
  int64_t own_tiles_ = 0;
  /// Whether pages may be dropped and computed again.
  bool recomputes_ = false;
  /// By tile: whether it has ever been computed, or is not to be.
  std::vector<bool> filled_;
  int64_t unfilled_ = 0;
  /// How many tiles have been computed in the session of this number.
  int64_t fills_ = 0;
  int64_t session_ = -1;
};

/// A stored node, of which this rank keeps its part if `sharding` has a split.
std::shared_ptr<StoredNode> store(at::IntArrayRef sizes, at::TensorOptions options,
                                  at::IntArrayRef extents, StoredNode::Source source,
                                  const Sharding& sharding);
/// Collective, as are those below. A stored node with the elements of `node`, and its split.
std::shared_ptr<StoredNode> stored_copy(const NodePtr& node);
/// A node with the elements of `node` that computes each of them once; `node` unless it is lazy.
NodePtr stored(const NodePtr& node);
/// A stored copy of `node` as it is now, which reads it no more.
std::shared_ptr<StoredNode> snapshot(const NodePtr& node);

}  // namespace aliquot::tiles
