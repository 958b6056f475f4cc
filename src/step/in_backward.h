#pragma once

#include "activations/manager.h"
#include "model/agreement.h"
#include "step/synchronous.h"

namespace aliquot {

/// The optimizer in backward: the worker applies each gradient as soon as it is reduced, and the
/// step does what is left. No gradient is kept, and a step that has begun cannot be skipped.
class InBackward : public Synchronous {
 public:
  InBackward(ShardedModel& model, ShardedOptimizer& optimizer) : Synchronous(model, optimizer) {
    optimizer.clipper.forbid_skips("update_in_backward");
  }

  void follow_optimizer(const std::function<std::vector<ParameterGroup>()>& groups) override {
    auto guard = std::make_unique<InBackwardGuard>(
        model().weights(), InBackwardUpdate::create(model().shards(), optimizer().fused), groups);
    guard_ = guard.get();
    model().gradients().set_in_backward_guard(std::move(guard));
  }

  void before_sync(const std::string& call) const override {
    if (guard_ != nullptr && guard_->has_begun()) guard_->refuse(call);
  }

  void step(StepCall step) override {
    model().gradients().flush();
    if (guard_ == nullptr) return Synchronous::step(std::move(step));
    const std::optional<std::string> error = guard_->end(step.groups);
    try {
      Synchronous::step(std::move(step));
    } catch (const std::exception& cause) {
      guard_->spoil();
      // Under local SGD, the other shard groups would wait for this one at the next average.
      const Mesh& mesh = *model().mesh();
      if (!mesh.is_flat()) mesh.world().sequencer().abandon(cause.what());
      throw;
    }
    if (error) fail(*error);
  }

  Subgroup reduce_gradients(const std::string& call,
                            const std::vector<std::string>& /*fingerprint*/) override {
    fail(call,
         " needs the gradients, which update_in_backward does not keep; "
         "aliquot.stats(model).grad_norm is that of the last step");
  }

  bool begin_batch(const StepInput& input) const override {
    if (input.count <= 1) return false;
    fail(kTrainStep, " was given ", input.count,
         " micro-batches, but update_in_backward cannot add gradients up; give it one");
  }

  bool has_partial_step() override {
    if (guard_ == nullptr) return false;
    // An update that backward has begun must not land on what is loaded.
    model().gradients().send_taken();
    end_pass();
    return std::ranges::count(
               model().shards().world_all_gather_object(kLoad, int{guard_->has_begun()}), 1) > 0;
  }

  void refuse_partial_step(const std::string& call) const override { guard_->refuse(call); }

  /// Forgets a step that was begun, all gradients and all edits; or throws and forgets nothing.
  void before_resume(const Path& checkpoint, bool has_gradients) override {
    if (has_gradients) {
      fail(checkpoint.string(),
           " was saved between the backward passes of a step, which update_in_backward cannot "
           "finish; resume without it, and save again after that step");
    }
    if (guard_ == nullptr) return;
    Gradients& gradients = model().gradients();
    Weights& weights = model().weights();
    run_collectively(model().shards(), kLoad, [&] { weights.require_geometries(); });
    guard_->abandon();
    for (int parameter = 0; parameter < weights.count(); ++parameter) gradients.drop(parameter);
    gradients.forget_taken();
    weights.discard_edits();
    model().synchronize(kLoad);
  }

 private:
  void scale_gradients(double factor) override {
    if (factor == 1) return;
    fail(kTrainStep, " would scale the gradients by ", factor,
         ", but update_in_backward has applied them; give every rank one micro-batch, and a "
         "loss_fn that returns a mean");
  }

  /// Gradients that have been applied cannot be given up.
  void on_out_of_memory(const Subgroup& /*group*/, int /*rank*/,
                        const std::string& /*call*/) override {}

  /// The gradient hooks own it. Null until `follow_optimizer`.
  InBackwardGuard* guard_ = nullptr;
};

}  // namespace aliquot
