#pragma once

#include "step/in_backward.h"

namespace aliquot {

/// The optimizer in backward under HSDP. A shard group stores a few units' gradients; the job then
/// all-reduces and applies those that every rank has made, and frees them. The ranks do that at
/// optional sync points, so they may take different paths, and the step does the rest.
class HybridInBackward final : public InBackward {
 public:
  using InBackward::InBackward;

  void step(StepCall step) override {
    model().gradients().flush();
    while (!waiting_.empty() && apply_common_gradients()) continue;
    waiting_.clear();
    InBackward::step(std::move(step));
  }

  void before_resume(const Path& checkpoint, bool has_gradients) override {
    InBackward::before_resume(checkpoint, has_gradients);
    waiting_.clear();
  }

 private:
  int64_t stored_gradient_bytes() const override {
    const ShardStore& store = model().shards().store();
    return predict_waiting_gradients(store.layout(), store.policy()) / store.layout().ranks();
  }

  InBackwardGuard::OnGiven on_given() override {
    return [this](int parameter) {
      waiting_.insert(parameter);
      // Groups of other sizes have other units. One that is ahead tries again as the rest catch up.
      while (exceeds_one_unit() && apply_common_gradients()) continue;
    };
  }

  bool exceeds_one_unit() const {
    const Layout& layout = model().shards().layout();
    std::set<int> units;
    int64_t bytes = 0;
    for (const int parameter : waiting_) {
      if (units.insert(layout.parameters()[parameter].unit).second)
        bytes += layout.unit_of(parameter).bytes();
    }
    return bytes > layout.unit_bytes();
  }

  /// An optional sync point of the job. Gives whether it applied any gradient.
  bool apply_common_gradients() {
    const std::string call = "update_in_backward's all-reduce";
    Shards& shards = model().shards();
    model().gradients().send_taken();
    const std::set<int> common =
        replica_gradients().find_common(waiting_, call).value_or(std::set<int>());
    if (common.empty()) return false;
    try {
      shards.barrier(call);
      replica_gradients().combine(
          shards.mesh().job(), true, call, [] {}, &common);
      in_backward_update().apply_stored(common, call);
    } catch (const std::exception& error) {
      // Some gradients may have been applied, and the other ranks would wait for the rest.
      const Communicator& world = shards.mesh().world();
      world.sequencer().abandon(concat("rank ", world.rank(), " failed: ", error.what()));
      throw;
    }
    for (const int parameter : common) waiting_.erase(parameter);
    return true;
  }

  /// The parameters whose gradient this rank has made, and which are not updated yet.
  std::set<int> waiting_;
};

}  // namespace aliquot
