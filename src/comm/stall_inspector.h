#pragma once

#include <algorithm>
#include <set>

#include "comm/coordinator.h"

namespace aliquot {

/// Finds out who is holding up the job, so that a timeout can name that rank. Shortly before its
/// timeout a rank inquires, and rank 0 pings all ranks to tell the frozen from the late. Runs on
/// rank 0, under the Sequencer's lock.
class StallInspector {
 public:
  explicit StallInspector(int size) : idle_(size) {}

  /// Gives the ranks to ping: those that do not owe a pong already.
  std::vector<int> inquire(int rank);
  void pong(int rank) { silent_.erase(rank); }

  /// Counts the threads of `rank` that wait, in any group, while nothing happens there.
  void count_idle(int rank, int change) { idle_[rank] += change; }
  bool all_idle() const { return std::ranges::count(idle_, 0) == 0; }

  /// The start of a timeout's message. Ranks report idle threads only if the job `has_children`.
  std::string diagnose(const Coordinator& coordinator, bool has_children) const;
  /// The ranks that have inquired. They are told again after each pong, until none is missing.
  std::set<int> ranks_to_answer();

 private:
  std::vector<int> idle_;
  std::set<int> silent_;
  std::set<int> inquirers_;
};

}  // namespace aliquot
