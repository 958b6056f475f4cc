#pragma once

// [Note: context parallelism]
// All ranks of a ContextGroup run one program on one batch, and so build the same nodes. A node
// may be *split*: each rank has some runs of one dimension, its *part*. An ordinary tensor, or a
// node without a split, has the same value on every rank.
//
//   - A lazy node takes its split from its inputs, and holds no data.
//   - A stored node that is split computes and keeps only this rank's part (distributed.h).
//   - Before ranks compute their parts, they work out from the nodes' regions which boxes of other
//     ranks each will read, and exchange those (exchange.h). That is how halos travel.
//   - A sum along the split is a partial sum, and is all-reduced if it is read (partial_sum.h).
//
// So a rule need not know of ranks. A split is only a choice of who computes: any gives the right
// result, and a poor one moves more bytes. Everything that makes a stored node or a sweep is
// collective, and must decide by shapes alone.

#include <memory>

#include "base/placement.h"
#include "tiles/box.h"

namespace aliquot::tiles {

class ContextGroup;
class Node;
struct Geometry;
struct Recipe;

/// How a node stands to the ranks that share a sample.
struct Sharding {
  bool is_split() const { return !split.is_whole(); }

  /// Null for a node that has nothing to do with them.
  std::shared_ptr<ContextGroup> group = nullptr;
  Split split = {};
  /// Some of it is computed from what only another rank has.
  bool remote = false;
  /// It is known that no rank's own part is.
  bool aligned = true;
  /// If it is a partial sum: this rank's term, scaled so that the terms' mean is the sum.
  std::shared_ptr<Node> term = nullptr;
};

/// One run a rank. Like all that give a Split here, it gives none for a size of 1.
Split even_split(int64_t dim, int64_t size, int ranks);
/// Each rank has a run from the start and one from the end, which balances causal attention.
Split zigzag_split(int64_t dim, int64_t size, int ranks);
/// `split` if it has that size, and otherwise a new one of its kind.
Split resized(const Split& split, int64_t size, int ranks);
/// The first of the longest among `dims`, which are not none.
int64_t longest_dim(at::IntArrayRef sizes, Dims dims);
/// A split with more runs than this would make tiles that are too small.
size_t most_runs(int ranks);
/// The parts of `box` that `rank` has.
std::vector<Box> parts_of(const Box& box, const Split& split, int rank);

/// Of what is computed over `sizes` by `recipe`. An input that does not say which dimensions it
/// follows is taken to have the same ones.
Sharding infer_sharding(at::IntArrayRef sizes, const Recipe& recipe);
/// Of a view of `node`, which lies in a storage by `strides`.
Sharding sharding_of_view(const Node& node, at::IntArrayRef strides, const Geometry& view);

}  // namespace aliquot::tiles
