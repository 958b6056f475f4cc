#pragma once

#include "activations/manager.h"
#include "engine/arrange.h"
#include "memory/pooling.h"
#include "step/policy.h"

namespace aliquot {

/// What runs a model's forward and backward passes: the activation manager, tensor parallelism, and
/// the executor of the schedule. For the training thread, outside any EngineScope, as the calls run
/// the user's code.
class Passes {
 public:
  /// `swap_tier` is where activations and tiles may go, or null.
  Passes(ShardedModel& model, StepPolicy& policy, const Arranged& arranged, const Config& config,
         const std::shared_ptr<Tier>& swap_tier);

  /// Collective. One whole step over this rank's micro-batches, which may be none: clears the
  /// gradients, runs forward and backward for each, calls `step` when the policy says, and clears
  /// them again. Gives the mean loss.
  double train_step(StepInput input, const std::function<void()>& step);
  /// Collective. Forward passes alone, with no gradients.
  double eval_step(const StepInput& input);
  /// Collective if an asynchronous schedule has micro-batches in flight, which it finishes. It must
  /// come before anything looks at the model's state.
  void drain(const std::function<void()>& step, const std::string& call);
  /// Before the user's `zero_grad()`: waits if another rank may yet read any model's gradients.
  void before_clearing_gradients();
  /// After the user's `zero_grad()`.
  void gradients_cleared();

  /// Null if activations are left to autograd.
  ActivationManager* manager() const { return manager_.get(); }
  /// Null without expert parallelism.
  const std::shared_ptr<ExpertParallel>& experts() const { return experts_; }
  Executor& executor() { return executor_; }

 private:
  void clear_gradients();
  void step_on(double terms, const std::function<void()>& step);
  /// For an asynchronous schedule: steps on the terms of all ranks of this stage.
  std::function<void(double)> stage_update(const std::function<void()>& step);

  ShardedModel& model_;
  StepPolicy& policy_;
  std::shared_ptr<ReplicaCheck> tensor_parallel_;
  std::shared_ptr<ExpertParallel> experts_;
  std::optional<Pooling> pooling_;
  std::shared_ptr<ActivationManager> manager_;
  Executor executor_;
};

}  // namespace aliquot
