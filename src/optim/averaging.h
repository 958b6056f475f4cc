#pragma once

#include <set>

#include "optim/fused.h"
#include "shard/replicas.h"

namespace aliquot {

/// Local SGD: HSDP shard groups step apart, and now and then all take the mean of their weights.
class Averaging {
 public:
  Averaging(Shards& shards, Replicas& replicas, FusedOptimizer& optimizer)
      : shards_(shards), replicas_(replicas), optimizer_(optimizer) {}

  /// This shard group has changed the parameter.
  void mark_changed(int parameter);

  /// Collective over the job. Averages the parameters that any group has changed, and gives them.
  std::vector<int> average_weights(const std::string& call);
  /// Collective over the job. All groups also take the highest step counts.
  void average_moments(const std::string& call);

 private:
  void average(StateKind state_kind, const std::set<int>& parameters, const std::string& call);

  Shards& shards_;
  Replicas& replicas_;
  FusedOptimizer& optimizer_;
  /// The parameters that this group has changed since the last average.
  std::set<int> changed_;
};

}  // namespace aliquot
