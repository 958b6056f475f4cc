#include "step/hybrid.h"

namespace aliquot {

Hybrid::Hybrid(ShardedModel& model, ShardedOptimizer& optimizer) : Synchronous(model, optimizer) {
  // The step waits for the last part, and each costs a few sync points.
  constexpr int kParts = 16;
  for (const Layout::Unit& unit : model.shards().layout().units())
    part_bytes_ += unit.trainable ? unit.bytes() / kParts : 0;
  model.gradients().after_each_gradient(std::bind_front(&Hybrid::on_gradient, this));
}

void Hybrid::step(StepCall step) {
  for (const auto& [parameter, passes] : std::exchange(progress_, {}).passes)
    most_passes_[parameter] = std::max(most_passes_[parameter], passes);
  Synchronous::step(std::move(step));
}

void Hybrid::on_gradient(int parameter) {
  const ShardStore& store = model().shards().store();
  // One thread at a time can lease offloaded state.
  if (++progress_.passes[parameter] != most_passes_[parameter] || progress_.ranks_differ ||
      store.is_offloaded(StateKind::kGradients)) {
    return;
  }
  // A unit's gradients are sent once it has them all.
  const Layout::Unit& unit = store.layout().unit_of(parameter);
  if (++progress_.finished[store.layout().parameters()[parameter].unit] <
      std::ssize(unit.parameters)) {
    return;
  }
  progress_.ready.insert(unit.parameters.begin(), unit.parameters.end());
  if ((progress_.bytes_since_sync_point += unit.bytes()) < part_bytes_) return;
  progress_.bytes_since_sync_point = 0;

  const std::string call = "the all-reduce between shard groups";
  const std::optional<std::set<int>> common =
      replica_gradients().find_common(progress_.ready, call);
  progress_.ranks_differ = !common;
  if (!common || common->empty()) return;
  replica_gradients().start_early(*common, call);
  for (const int each : *common) progress_.ready.erase(each);
}

}  // namespace aliquot
