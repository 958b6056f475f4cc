#pragma once

#include <map>
#include <memory>
#include <string_view>

#include "solver/planner.h"

namespace aliquot {

/// Matches a running pass with the traced one, to find which activation policy its operators get.
///
/// The two need not be alike: a use of a parameter says where the pass has got to. If its tensors
/// turn out larger than the trace's, it goes on under a plan for that size.
class Follower {
 public:
  /// `plan` is the planner's for `limit`.
  Follower(std::shared_ptr<Planner> planner, int64_t limit, ActivationPlan plan);

  void restart();
  /// Before each operator of the running pass; `count_results` comes after it.
  void advance(std::string_view name, int parameter);
  void count_results(int64_t bytes);

  /// Whether the running pass has more operators than the traced one, or larger results.
  bool has_outgrown() const;

  /// Whether its results have been so much larger that no plan keeps it within `bytes`.
  bool cannot_fit(int64_t bytes) const;

  /// The traced operator that the latest running one is matched with.
  int place() const { return place_; }
  const PassSegment& segment() const;

  /// Bytes that the plan's peak leaves free at a place, for copies that are on their way.
  int64_t forward_headroom(int place) const;
  /// The least headroom from the backward of `from` down to just before that of `to`.
  int64_t backward_headroom(int from, int to) const;

 private:
  int64_t scaled(int64_t bytes) const;

  std::shared_ptr<Planner> planner_;
  int64_t limit_;
  /// The plans so far, by how many times the trace's sizes have been grown.
  std::map<int, ActivationPlan> plans_;
  std::map<int, std::vector<int>> uses_;
  int growths_ = 0;
  /// The most by which the results so far have been larger than the trace's.
  double ratio_ = 1;
  int place_ = 0;
  int next_ = 0;
  bool matched_ = false;
  int64_t operators_ = 0;
  int64_t seen_bytes_ = 0;
  int64_t traced_bytes_ = 0;
};

}  // namespace aliquot
