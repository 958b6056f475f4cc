#pragma once

#include "tiles/evaluation.h"

namespace aliquot::tiles {

/// A loop over the tiles of a box, each of which reads regions of some nodes.
struct Sweep {
  /// One that reads `node` in `box`, or all of it.
  static Sweep over(const NodePtr& node, const Box& box);
  static Sweep over(const NodePtr& node) { return over(node, box_of(node->sizes)); }

  /// The extents of tiles that fit the workspace, and take the least work in all. It halves one
  /// dimension at a time, so halos, rows that are computed whole and the pages of stored nodes all
  /// have their say through their costs.
  Shape choose_extents() const;

  using Visit = std::function<void(const Box&, const Tiles&)>;
  /// Calls `visit` for each tile in order, while the next one's pages are being read. Collective if
  /// it reads what context-parallel ranks share, which each then reads all of.
  void run(const TileGrid& grid, const Visit& visit) const;
  void run(const Visit& visit) const { run(TileGrid(domain, choose_extents()), visit); }

  Box domain;
  std::function<Regions(const Box&)> regions;
  /// What `visit` allocates and writes for a tile. May be null.
  std::function<int64_t(const Box&)> own_bytes = nullptr;
  /// The dimensions that must not be cut.
  Dims whole = {};
};

/// The elements of `node` in `box`, computed in as many tiles as that takes. Not to be written.
at::Tensor read(const NodePtr& node, const Box& box);
inline at::Tensor read(const NodePtr& node) {
  return read(node, box_of(node->sizes));
}
/// Copies all of `node` into an ordinary tensor of its shape.
void read_into(const NodePtr& node, const at::Tensor& tensor);

}  // namespace aliquot::tiles
