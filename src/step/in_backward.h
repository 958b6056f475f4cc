#pragma once

#include "activations/manager.h"
#include "model/agreement.h"
#include "step/synchronous.h"

namespace aliquot {

/// The optimizer in backward: the worker applies each gradient as soon as it is reduced, and the
/// step does what is left. No gradient is kept, and a step that has begun cannot be skipped.
class InBackward : public Synchronous {
 public:
  InBackward(ShardedModel& model, ShardedOptimizer& optimizer)
      : Synchronous(model, optimizer),
        update_(std::make_shared<InBackwardUpdate>(model.shards(), optimizer.fused)) {
    optimizer.clipper.forbid_skips("update_in_backward");
    // The shards keep it alive, as other ranks may send gradients after this model is freed.
    model.shards().reducer().apply_in_backward(std::bind_front(&InBackwardUpdate::on_sum, update_));
    model.shards().after_rounds(std::bind_front(&InBackwardUpdate::after_round, update_));
  }

  int64_t buffer_bytes() const override {
    return Synchronous::buffer_bytes() + update_->buffer_bytes() + stored_gradient_bytes();
  }

  void follow_optimizer(const std::function<std::vector<ParameterGroup>()>& groups) override {
    auto guard = std::make_unique<InBackwardGuard>(model().weights(), update_, groups, on_given());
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
      // Under local SGD, the other groups would wait for this one at the next average.
      const Mesh& mesh = *model().mesh();
      if (mesh.grid().local_sgd)
        mesh.world().sequencer().abandon(
            concat(cause.what(), ", in a new job: this one has ended"));
      throw;
    }
    if (error) fail(*error);
  }

  const char* why_gradients_are_hidden() const override {
    return " needs the gradients, which update_in_backward does not keep; "
           "aliquot.stats(model).grad_norm is that of the last step";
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
    const auto begun = model().shards().world_all_gather_object(kLoad, int{guard_->has_begun()});
    return std::ranges::count(begun, 1) > 0;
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

 protected:
  /// The gradients of units that wait for the step, as a parameter of theirs has replicas. They
  /// count even if they are offloaded now, as a budget may yet move them to the device.
  virtual int64_t stored_gradient_bytes() const {
    Shards& shards = model().shards();
    const ShardStore& store = shards.store();
    const auto is_shared = [&](int parameter) { return shards.local_shard(parameter).is_shared(); };
    int64_t bytes = 0;
    for (int index = 0; index < std::ssize(store.layout().units()); ++index) {
      const Layout::Unit& unit = store.layout().units()[index];
      if (!unit.trainable || std::ranges::none_of(unit.parameters, is_shared)) continue;
      const int64_t gathered = store.policy().optimizer == Placement::kWhole ? unit.bytes() : 0;
      bytes += store.layout().shard_size(index, store.rank()) * unit.element_bytes + gathered;
    }
    return bytes;
  }
  virtual InBackwardGuard::OnGiven on_given() { return nullptr; }
  InBackwardUpdate& in_backward_update() const { return *update_; }

 private:
  void scale_gradients(double factor) override {
    if (factor == 1) return;
    fail(kTrainStep, " would scale the gradients by ", factor,
         ", but update_in_backward has applied them; give every rank one micro-batch, and a "
         "loss_fn that returns a mean, and go on from a checkpoint");
  }

  void skip_step(const Communicator& /*group*/, int rank, const std::string& /*call*/) override {
    fail("rank ", rank,
         " ran out of memory, and update_in_backward cannot skip a step; load a checkpoint, and "
         "use smaller batches");
  }

  std::shared_ptr<InBackwardUpdate> update_;
  /// The gradient hooks own it. Null until `follow_optimizer`.
  InBackwardGuard* guard_ = nullptr;
};

}  // namespace aliquot
