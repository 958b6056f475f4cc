#include "comm/rank_tree.h"

namespace aliquot {
namespace {

std::vector<Range> child_subtrees(Range subtree) {
  return split({subtree.begin + 1, subtree.end}, subtree.size() / 2);
}

}  // namespace

RankTree::RankTree(int rank, int size) : subtree{0, size}, children(child_subtrees(subtree)) {
  while (subtree.begin != rank) {
    parent = static_cast<int>(subtree.begin);
    subtree = rank < children.front().end ? children.front() : children.back();
    children = child_subtrees(subtree);
  }
}

std::vector<int> RankTree::neighbours() const {
  std::vector<int> ranks;
  if (parent >= 0) ranks.push_back(parent);
  for (const Range child : children) ranks.push_back(static_cast<int>(child.begin));
  return ranks;
}

void add_terms(std::vector<double>& sums, const std::vector<double>& terms) {
  sums.resize(std::max(sums.size(), terms.size()));
  for (size_t i = 0; i < terms.size(); ++i) sums[i] += terms[i];
}

std::vector<double> sum_in_tree_order(std::span<const std::vector<double>> by_rank) {
  std::vector<double> sums = by_rank.front();
  for (const Range child : child_subtrees({0, std::ssize(by_rank)}))
    add_terms(sums, sum_in_tree_order(by_rank.subspan(child.begin, child.size())));
  return sums;
}

}  // namespace aliquot
