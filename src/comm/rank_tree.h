#pragma once

#include <span>
#include <vector>

#include "base/sizes.h"

namespace aliquot {

/// One rank's place in the binary tree along which a group's control messages travel. A subtree is
/// a run of ranks that starts with its root, so most of the tree's links lie within a host.
struct RankTree {
  RankTree(int rank, int size);

  int rank() const { return static_cast<int>(subtree.begin); }
  /// Its children, and its parent if it has one, in ascending order.
  std::vector<int> neighbours() const;

  Range subtree;
  /// -1 for rank 0.
  int parent = -1;
  /// The children's subtrees, in order.
  std::vector<Range> children;
};

/// Adds `terms` to `sums`. An empty vector stands for zeros.
void add_terms(std::vector<double>& sums, const std::vector<double>& terms);

/// Adds up each rank's terms in the order in which they meet on their way up the tree.
std::vector<double> sum_in_tree_order(std::span<const std::vector<double>> by_rank);

}  // namespace aliquot
