#pragma once

#include "step/synchronous.h"

namespace aliquot {

/// HSDP's step. In the backward pass that is likely to be a step's last, the shard groups
/// all-reduce each part of the gradients while they make the next. They agree on the parts at
/// optional sync points, so they may take different paths, and the step does the rest.
class Hybrid final : public Synchronous {
 public:
  Hybrid(ShardedModel& model, ShardedOptimizer& optimizer);
  ~Hybrid() override { model().gradients().after_each_gradient(nullptr); }

  void step(StepCall step) override;
  void forget_passes() override {
    most_passes_.clear();
    progress_ = {};
  }

 private:
  /// What a step has had so far.
  struct Progress {
    /// By parameter.
    std::map<int, int> passes;
    /// By unit: how many of its parameters have had their last pass.
    std::map<int, int> finished;
    /// The parameters of the finished units, until they are all-reduced.
    std::set<int> ready;
    int64_t bytes_since_sync_point = 0;
    bool ranks_differ = false;
  };

  void on_gradient(int parameter);

  Progress progress_;
  /// By parameter: the most passes that a step has had.
  std::map<int, int> most_passes_;
  int64_t part_bytes_ = 0;
};

}  // namespace aliquot
