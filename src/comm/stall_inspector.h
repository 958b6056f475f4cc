#pragma once

#include "comm/coordinator.h"

namespace aliquot {

/// Finds out who is holding up the job, so that a timeout can name that rank. Shortly before its
/// timeout a rank inquires, and rank 0 pings all ranks to tell the frozen from the late. Runs on
/// rank 0. Not thread-safe.
class StallInspector {
 public:
  /// A rank's answer to a ping.
  struct Status {
    /// It is known to have no thread that waits for other ranks.
    bool busy = false;
    /// The user's collective that it may be stuck in, if that was its last request.
    std::string user_collective = {};

    auto fields() { return std::tie(busy, user_collective); }
  };

  /// Errors call the ranks by `job_ranks`.
  explicit StallInspector(std::vector<int> job_ranks)
      : job_ranks_(std::move(job_ranks)), statuses_(job_ranks_.size()) {}

  /// Gives whether to ping the ranks, which is so unless some owe a pong already.
  bool inquire(const RankSet& ranks);
  void pong(int rank, Status status);

  /// The start of a timeout's message.
  std::string diagnose(const Coordinator& coordinator) const;
  /// The ranks that have inquired. They are told again after each pong, until none is missing.
  RankSet ranks_to_answer();

 private:
  std::string name(const std::vector<int>& ranks) const;

  std::vector<int> job_ranks_;
  std::vector<Status> statuses_;
  RankSet silent_;
  RankSet inquirers_;
};

}  // namespace aliquot
