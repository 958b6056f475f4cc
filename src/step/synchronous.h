#pragma once

#include "shard/replica_gradients.h"
#include "step/policy.h"

namespace aliquot {

/// The plain step: `ranks()` finish the gradient reduction, clip, and update together.
class Synchronous : public StepPolicy {
 public:
  Synchronous(ShardedModel& model, ShardedOptimizer& optimizer);

  void on_arrival() override;
  int64_t buffer_bytes() const override;
  void finish_gradients(const std::string& call, std::optional<int> out_of_memory) override;
  bool begin_batch(const StepInput& /*input*/) const override {
    return !model().mesh()->shares_passes();
  }
  LossTotals end_batch(const LossTotals& own, const StepOnMean& step) override;
  bool divide_gradients(double count) override;

 protected:
  void update(const StepCall& step) override;
  /// Collective over `ranks()`. Multiplies the gradients made so far.
  virtual void scale_gradients(double factor);
  /// Collective over `group`, once a rank has given up its gradients as `rank` ran out of memory.
  /// All give up theirs, and the next step is skipped.
  virtual void skip_step(const Communicator& group, int rank, const std::string& call);
  /// Collective over `group`. Each data group then has its reduced gradients.
  SyncReport finish_reduction(const Communicator& group, const std::string& call,
                              const std::vector<std::string>& fingerprint = {});
  ReplicaGradients& replica_gradients() { return replica_gradients_.value(); }

 private:
  /// Collective. Calls `skip_step` if a rank that ran `out_of_memory` has lost gradients.
  void skip_if_lost(const Communicator& group, std::optional<int> out_of_memory,
                    const std::string& call);
  /// Collective, straight after `finish_reduction`. Gives all data groups that hold a copy of a
  /// parameter the same, total gradient.
  void all_reduce_copies(const Communicator& group, const std::string& call);
  void apply_gradients(const Communicator& group, const StepCall& step);

  /// Empty unless replicas step together.
  std::optional<ReplicaGradients> replica_gradients_;
  /// The gradients' count of changes when their copies were last all-reduced, or -1.
  int64_t all_reduced_at_ = 0;
};

}  // namespace aliquot
