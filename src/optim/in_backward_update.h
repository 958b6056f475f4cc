#pragma once

#include "optim/fused.h"

namespace aliquot {

/// Updates a rank's piece of a parameter on the worker, as soon as its gradient is reduced, so that
/// the gradient is never stored. The step then does only what is left.
class InBackwardUpdate {
 public:
  /// The shards keep the result alive, as other ranks may still send gradients after this one has
  /// freed its model.
  static std::shared_ptr<InBackwardUpdate> create(Shards& shards,
                                                  std::shared_ptr<FusedOptimizer> optimizer);

  /// For the training thread, between a step and its next contribution.
  void set_groups(std::vector<ParameterGroup> groups);
  const std::vector<ParameterGroup>& groups() const { return groups_; }
  bool trains(int parameter) const { return group_of_[parameter] >= 0; }

 private:
  std::vector<ParameterGroup> groups_;
  std::vector<int> group_of_;
};

}  // namespace aliquot
