#pragma once

#include <map>

#include "optim/fused.h"

namespace aliquot {

/// Updates what a rank holds of a parameter on the worker, as soon as its gradient is reduced, so
/// that the gradient is never stored. The step then does only what is left.
class InBackwardUpdate {
 public:
  InBackwardUpdate(Shards& shards, std::shared_ptr<FusedOptimizer> optimizer);

  /// For the training thread, between a step and its next contribution.
  void set_groups(std::vector<ParameterGroup> groups);
  const std::vector<ParameterGroup>& groups() const { return groups_; }
  bool trains(int parameter) const { return group_of_.contains(parameter); }
  int64_t buffer_bytes() const { return bucket_.tensor.numel(); }

  /// Collective, on the training thread after a sync point. Applies stored gradients, and frees
  /// them.
  void apply_stored(const std::set<int>& parameters, const std::string& call);

  /// A Reducer::Applier.
  void on_sum(int span, const Values& sum, double factor);
  /// On the worker, and collective.
  void after_round();

 private:
  /// Applies the waiting spans, once their bucket has been all-gathered by a call that it gives to
  /// `on_worker`.
  void apply_waiting(const std::function<void(const std::function<void()>&)>& on_worker);
  void apply(int span, const Values& gradients, double factor);
  /// A view of `bucket_`, for a range of the span's bucket.
  at::Tensor in_bucket(int span, Range range) const;

  Shards& shards_;
  const Layout& layout_ = shards_.layout();
  std::shared_ptr<FusedOptimizer> optimizer_;
  std::vector<ParameterGroup> groups_;
  std::map<int, int> group_of_;
  /// Where every rank updates everything, a round's sums are all-gathered here. Otherwise empty.
  Buffer bucket_;
  /// The spans in `bucket_`, with their factors.
  std::map<int, double> waiting_;
};

}  // namespace aliquot
