#pragma once

#include "optim/fused.h"
#include "shard/replicas.h"

namespace aliquot {

/// Local SGD: HSDP shard groups step apart, and now and then all take the mean of their weights.
class Averaging {
 public:
  Averaging(Shards& shards, Replicas& replicas, FusedOptimizer& optimizer);

  /// This shard group has changed the parameter.
  void mark_changed(int parameter);

  /// Collective over the job. Gives the parameters that it has averaged: those that any shard group
  /// had changed.
  std::vector<int> average_weights(const std::string& call);
  /// Collective over the job. All groups also take the highest step counts.
  void average_moments(const std::string& call);

 private:
  /// `wanted` is by parameter.
  void average(StateKind state_kind, const std::vector<bool>& wanted, const std::string& call);

  Shards& shards_;
  Replicas& replicas_;
  FusedOptimizer& optimizer_;
  /// By parameter: '1' if this group has changed it since the last average.
  std::string changed_;
};

}  // namespace aliquot
