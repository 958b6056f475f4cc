#pragma once

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "comm/coordinator.h"

namespace aliquot {

/// Finds out who is holding up the job, so that a timeout can name that rank. Shortly before its
/// timeout a rank inquires, and rank 0 pings all ranks to tell the frozen from the late. Runs on
/// rank 0, under the Sequencer's lock.
class StallInspector {
 public:
  explicit StallInspector(int size) : idle_(size) {}

  /// Gives the ranks to ping: those that do not owe a pong already.
  std::vector<int> inquire(int rank) {
    inquirers_.insert(rank);
    std::vector<int> to_ping;
    for (int peer = 1; peer < std::ssize(idle_); ++peer) {
      if (silent_.insert(peer).second) to_ping.push_back(peer);
    }
    return to_ping;
  }
  void pong(int rank) { silent_.erase(rank); }

  /// Counts the threads of `rank` that wait, in any group, while nothing happens there.
  void count_idle(int rank, int change) { idle_[rank] += change; }
  bool all_idle() const { return std::ranges::count(idle_, 0) == 0; }

  /// The start of a timeout's message. Ranks report idle threads only if the job `has_children`.
  std::string diagnose(const Coordinator& coordinator, bool has_children) const {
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

  /// The ranks that have inquired. They are told again after each pong, until none is missing.
  std::set<int> ranks_to_answer() {
    return silent_.empty() ? std::exchange(inquirers_, {}) : inquirers_;
  }

 private:
  std::vector<int> idle_;
  std::set<int> silent_;
  std::set<int> inquirers_;
};

}  // namespace aliquot
