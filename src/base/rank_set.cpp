#include "base/rank_set.h"

#include <limits>
#include <utility>

namespace aliquot {

RankSet::RankSet(Range run) {
  if (!run.empty()) runs_.push_back(run);
}

int RankSet::size() const {
  int64_t size = 0;
  for (const Range run : runs_) size += run.size();
  return static_cast<int>(size);
}

bool RankSet::contains(int rank) const {
  const auto run = std::ranges::upper_bound(runs_, rank, {}, &Range::end);
  return run != runs_.end() && run->begin <= rank;
}

std::vector<int> RankSet::list() const {
  std::vector<int> ranks;
  for (const Range run : runs_) {
    for (int64_t rank = run.begin; rank < run.end; ++rank) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

RankSet& RankSet::operator|=(const RankSet& other) {
  std::vector<Range> both(runs_.size() + other.runs_.size());
  std::ranges::merge(runs_, other.runs_, both.begin(), {}, &Range::begin, &Range::begin);
  runs_.clear();
  for (const Range run : both) {
    if (runs_.empty() || runs_.back().end < run.begin) runs_.push_back(run);
    runs_.back().end = std::max(runs_.back().end, run.end);
  }
  return *this;
}

RankSet RankSet::operator&(const RankSet& other) const {
  RankSet common;
  for (auto a = runs_.begin(), b = other.runs_.begin();
       a != runs_.end() && b != other.runs_.end();) {
    if (const Range run = intersect(*a, *b); !run.empty()) common.runs_.push_back(run);
    ++(a->end < b->end ? a : b);
  }
  return common;
}

RankSet RankSet::operator-(const RankSet& other) const {
  RankSet outside;
  int64_t begin = -1;
  for (const Range run : other.runs_)
    outside.runs_.push_back({std::exchange(begin, run.end), run.begin});
  outside.runs_.push_back({begin, std::numeric_limits<int64_t>::max()});
  return *this & outside;
}

}  // namespace aliquot
