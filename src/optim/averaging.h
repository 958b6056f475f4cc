#pragma once

#include "optim/native.h"
#include "shard/counterparts.h"

namespace aliquot {

/// Local SGD: islands step apart, and now and then all take the mean of their weights.
class Averaging {
 public:
  Averaging(Shards& shards, Counterparts& counterparts, NativeOptimizer& optimizer);

  /// This shard group has changed the parameter.
  void mark_changed(int parameter);

  /// Both are collective over the job. The first gives the parameters that it has averaged: those
  /// that any island had changed.
  std::vector<int> average_weights(const std::string& call);
  void average_moments(const std::string& call);

 private:
  /// `wanted` is by parameter.
  void average(Plane plane, const std::vector<bool>& wanted, const std::string& call);

  Shards& shards_;
  Counterparts& counterparts_;
  NativeOptimizer& optimizer_;
  std::string changed_;
};

}  // namespace aliquot
