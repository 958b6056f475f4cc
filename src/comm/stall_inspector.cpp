#include "comm/stall_inspector.h"

#include <utility>

#include "base/error.h"
#include "base/transformed.h"

namespace aliquot {

bool StallInspector::inquire(const RankSet& ranks) {
  inquirers_ |= ranks;
  if (!silent_.empty()) return false;
  silent_ = RankSet::all(static_cast<int>(statuses_.size()));
  return true;
}

void StallInspector::pong(int rank, Status status) {
  silent_ = silent_ - RankSet::of(rank);
  statuses_[rank] = std::move(status);
}

std::string StallInspector::name(const std::vector<int>& ranks) const {
  return name_ranks(transformed(ranks, [&](int rank) { return job_ranks_[rank]; }));
}

std::string StallInspector::diagnose(const Coordinator& coordinator) const {
  const auto size = static_cast<int>(statuses_.size());
  // A silent rank's descendants have never had the ping.
  std::vector<int> frozen;
  for (RankSet rest = silent_; !rest.empty();
       rest = rest - RankSet(RankTree(frozen.back(), size).subtree)) {
    frozen.push_back(rest.front());
  }
  if (!frozen.empty()) return concat(name(frozen), " stopped responding");

  std::vector<int> absent = first_ranks(size);
  std::erase_if(absent,
                [&](int rank) { return !statuses_[rank].busy || inquirers_.contains(rank); });
  if (absent.empty()) absent = coordinator.absent();
  if (absent.empty()) return "an exchange between the ranks has not finished";
  const std::string& call = statuses_[absent.front()].user_collective;
  return concat(name(absent), call.empty() ? "" : concat(", last seen in ", call, ","),
                " had not arrived");
}

RankSet StallInspector::ranks_to_answer() {
  return silent_.empty() ? std::exchange(inquirers_, {}) : inquirers_;
}

}  // namespace aliquot
