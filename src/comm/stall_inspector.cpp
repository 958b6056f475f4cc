#include "comm/stall_inspector.h"

#include <utility>

#include "base/error.h"

namespace aliquot {

std::vector<int> StallInspector::inquire(int rank) {
  inquirers_.insert(rank);
  std::vector<int> to_ping;
  for (int peer = 1; peer < std::ssize(idle_); ++peer) {
    if (silent_.insert(peer).second) to_ping.push_back(peer);
  }
  return to_ping;
}

std::string StallInspector::diagnose(const Coordinator& coordinator, bool has_children) const {
  if (!silent_.empty()) {
    return concat(name_ranks({silent_.begin(), silent_.end()}), " stopped responding");
  }
  std::vector<int> absent;
  for (int rank = 0; has_children && rank < std::ssize(idle_); ++rank) {
    if (idle_[rank] == 0 && !inquirers_.contains(rank)) absent.push_back(rank);
  }
  if (absent.empty()) absent = coordinator.absent();
  if (absent.empty()) return "an exchange between the ranks has not finished";
  const std::string& call = coordinator.last_user_collective(absent.front());
  return concat(name_ranks(absent), call.empty() ? "" : concat(", last seen in ", call, ","),
                " had not arrived");
}

std::set<int> StallInspector::ranks_to_answer() {
  return silent_.empty() ? std::exchange(inquirers_, {}) : inquirers_;
}

}  // namespace aliquot
