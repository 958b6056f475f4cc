#pragma once

#include "solver/chain.h"
#include "solver/simulator.h"

namespace aliquot {

struct ActivationPlan {
  std::vector<PassSegment> segments;
  Simulator::Outcome outcome;
};

/// Chooses, piece by piece of a traced pass, whether to keep, recompute or swap what it saves.
class Planner {
 public:
  /// `allowed` says which means it may use; `bandwidth` is that of the tier to swap to. A peak
  /// includes what `waiting` earlier passes hold until their backward, as in a pipeline.
  Planner(Trace trace, ActivationPolicy allowed, double bandwidth, int64_t waiting = 0);
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  const Trace& trace() const { return trace_; }

  const ActivationPlan& keeping_all() const { return keeping_all_; }
  const ActivationPlan& smallest();
  /// The quickest plan whose peak is within `limit`; or the smallest, if that is not.
  ActivationPlan within(int64_t limit);

 private:
  struct Table {
    std::vector<Link> links;
    /// The least limit that a chain of them meets.
    int64_t least_limit = 0;
  };

  Simulator::Outcome simulate(std::span<const PassSegment> segments);
  std::vector<Link> make_links(bool readers_keep);
  std::optional<ActivationPlan> solve(const Table& table, int64_t limit);

  Trace trace_;
  ActivationPolicy allowed_;
  int64_t waiting_;
  Simulator simulator_;
  ActivationPlan keeping_all_;
  /// The first operator of each piece, and then the end.
  std::vector<int> cuts_;
  /// One for each of the simulator's guesses.
  std::vector<Table> tables_;
  std::optional<ActivationPlan> smallest_;
};

}  // namespace aliquot
