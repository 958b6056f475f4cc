// The ways to take an optimizer step. To add one, derive a class from StepPolicy or Synchronous,
// and give it a line in `make_step_policy`.
#pragma once

#include "config/config.h"
#include "pipeline/executor.h"
#include "step/clipper.h"
#include "step/unfused.h"

namespace aliquot {

/// The parts that every policy makes its steps from.
struct ShardedOptimizer {
  ShardedOptimizer(ShardedModel& model, const std::vector<OptimizerSpec>& optimizers,
                   GradientClipper::Settings settings)
      : fused(std::make_shared<FusedOptimizer>(model.shards())),
        unfused(model, optimizers),
        clipper(model, *fused, settings) {}

  /// Shared with the worker thread, where some policies update.
  std::shared_ptr<FusedOptimizer> fused;
  UnfusedOptimizer unfused;
  GradientClipper clipper;
};

/// One call of `optimizer.step()`.
struct StepCall {
  const OptimizerSpec& optimizer;
  std::vector<ParameterGroup> groups;
  const NamedTensors& buffers;
  /// What the ranks that step together must agree on. `StepPolicy::step` fills it in.
  std::vector<std::string> fingerprint = {};
};

/// Decides when gradients become updates, and which ranks wait for each other. No other code knows
/// which policy is in use. For the training thread.
class StepPolicy : public SyncListener {
 public:
  /// Takes a step on gradients of a loss that was summed over `count` items, such as tokens.
  using StepOnMean = std::function<void(double count)>;

  StepPolicy(ShardedModel& model, ShardedOptimizer& optimizer);

  /// The ranks that take a step together.
  virtual const Communicator& ranks() const { return model_.mesh()->step_group(); }
  /// Whether shards may change between sync points, so that no rank may look at them alone.
  virtual bool updates_in_background() const { return false; }
  /// The most that a step's own communication buffers take on the device.
  virtual int64_t buffer_bytes() const { return 0; }

  /// Before the first backward pass. `groups` gives the optimizer's groups whenever it is called.
  virtual void follow_optimizer(const std::function<std::vector<ParameterGroup>()>& /*groups*/) {}
  /// Collective over `ranks()`. Calls `update`, and then readies the model for the next step.
  virtual void step(StepCall step);
  /// An optimizer has changed the parameter's shards.
  virtual void mark_updated(int parameter);
  /// Collective. Finishes the gradients for a reader, and gives the ranks that they are reduced
  /// over. Throws if the policy never has such gradients.
  const Communicator& reduce_gradients(const std::string& call,
                                       const std::vector<std::string>& fingerprint);

  /// Null, or the end of a sentence that says why the program cannot have the reduced gradients.
  virtual const char* why_gradients_are_hidden() const { return nullptr; }
  /// Collective over the step group, straight after a sync point that followed a flush. Finishes
  /// the gradients, and leaves the weights' edits alone.
  virtual void finish_gradients(const std::string& /*call*/, std::optional<int> /*out_of_memory*/) {
  }

  /// Before `train_step` runs `input`; may refuse it. Gives whether the job can go on, skipping the
  /// step, if a rank runs out of memory.
  virtual bool begin_batch(const StepInput& /*input*/) const { return false; }
  /// After this rank's passes in `train_step`. Calls `step` unless the schedule does, and gives the
  /// totals whose mean loss is returned.
  virtual LossTotals end_batch(const LossTotals& own, const StepOnMean& step) = 0;
  /// Collective over `ranks()`. Makes the next step use the mean over the loss's `count` items,
  /// which `end_batch` or the schedule has summed. Gives false if no step is to be taken.
  virtual bool divide_gradients(double count) = 0;

  /// Collective over the job, after a sync point. Leaves all replicas with the same weights.
  virtual void before_reading_weights(const std::string& /*call*/) {}
  /// Collective over the job. Leaves all replicas with the one state that a checkpoint holds.
  virtual void before_save() {}
  /// On saving and on resuming. When gradients are summed depends on the passes of earlier steps,
  /// which a checkpoint does not hold.
  virtual void forget_passes() { model_.gradients().forget_passes(); }
  /// Null, or why gradients that have not been stepped cannot be saved.
  virtual const char* why_gradients_cannot_be_saved() const { return nullptr; }
  /// Collective over the job, at the start of a load. Whether any rank has applied a part of a
  /// step, so that there can be no sync point until `before_resume`.
  virtual bool has_partial_step() { return false; }
  /// After `has_partial_step` gave true: throws that `call` cannot be made.
  virtual void refuse_partial_step(const std::string& /*call*/) const {}
  /// Collective over the job, once `checkpoint` is known to be sound. May still refuse it.
  virtual void before_resume(const Path& /*checkpoint*/, bool /*has_gradients*/) {}

 protected:
  /// Turns the gradients into an update, or sends them on their way to one.
  virtual void update(const StepCall& step) = 0;

  ShardedModel& model() const { return model_; }
  ShardedOptimizer& optimizer() const { return optimizer_; }

 private:
  ShardedModel& model_;
  ShardedOptimizer& optimizer_;
  /// A compiled model's passes begin unseen, so its buffers are backed up after each step instead.
  bool backs_up_after_step_ = false;
};

/// The ranks must pass a barrier between this and their first step.
std::unique_ptr<StepPolicy> make_step_policy(ShardedModel& model, ShardedOptimizer& optimizer,
                                             const config::StepMode& mode);

/// Collective over the job. Adds up all ranks' totals, counting a tensor-parallel group once.
LossTotals all_reduce_losses(const ShardedModel& model, const LossTotals& own,
                             const std::string& call);

}  // namespace aliquot
