#pragma once

#include <tuple>
#include <vector>

#include "base/sizes.h"

namespace aliquot {

/// A set of ranks, kept as runs of consecutive ones. So "all ranks" costs the same in any job.
class RankSet {
 public:
  RankSet() = default;
  explicit RankSet(Range run);
  static RankSet of(int rank) { return RankSet({rank, rank + 1}); }
  static RankSet all(int size) { return RankSet({0, size}); }

  bool empty() const { return runs_.empty(); }
  int size() const;
  /// The lowest rank. The set must not be empty.
  int front() const { return static_cast<int>(runs_.front().begin); }
  bool contains(int rank) const;
  /// In ascending order.
  std::vector<int> list() const;

  RankSet& operator|=(const RankSet& other);
  RankSet operator&(const RankSet& other) const;
  RankSet operator-(const RankSet& other) const;
  bool operator==(const RankSet&) const = default;

  auto fields() { return std::tie(runs_); }

 private:
  /// In order; none is empty, and no two touch.
  std::vector<Range> runs_;
};

/// A value, and the ranks that have it.
template <class T>
struct RankValue {
  RankSet ranks;
  T value;
};

/// Each rank's value, from `distinct`, which must cover the ranks from 0 on.
template <class T>
std::vector<T> by_rank(const std::vector<RankValue<T>>& distinct) {
  size_t size = 0;
  for (const RankValue<T>& each : distinct) size += each.ranks.size();
  std::vector<T> values(size);
  for (const RankValue<T>& each : distinct) {
    for (const int rank : each.ranks.list()) values[rank] = each.value;
  }
  return values;
}

/// The ranks from 0 to `count` - 1.
inline std::vector<int> first_ranks(int count) {
  return RankSet::all(count).list();
}

/// The index of `rank` in `ranks`.
inline int rank_among(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

}  // namespace aliquot
