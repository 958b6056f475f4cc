#include "engine/handover.h"

#include "init/deferred.h"
#include "model/agreement.h"
#include "shard/reduced_gradients.h"

namespace aliquot {

Handover::Handover(Runtime& from, const ParameterTable& table) : from_(from) {
  if (old_.weights().edits().is_open()) {
    fail(
        "the model has changed, and cannot be sharded again inside aliquot.gathered(); leave the "
        "block before training or saving it");
  }
  for (int parameter = 0; parameter < table.size(); ++parameter) {
    const std::optional<int> before = old_.table().find(table.tensors[parameter]);
    if (before && !old_.weights().is_reshaped(*before)) places_[*before] = parameter;
  }
  const std::vector<std::string> fingerprint = transformed(table.names, [](const auto& names) {
    return concat("there is a parameter '", names.front(), "'");
  });
  if (from_.policy().why_gradients_are_hidden() == nullptr) {
    from_.policy().reduce_gradients(kShardAgain, fingerprint);
  } else {
    old_.synchronize(kShardAgain, fingerprint);
  }
  from_.checkpointer()->wait_for_save();
  require_equal_starts(table);
}

void Handover::require_equal_starts(const ParameterTable& table) const {
  struct Start {
    uint64_t hash = 0;
    bool has_gradient = false;
    auto fields() { return std::tie(hash, has_gradient); }
  };
  std::vector<Start> own(table.size());
  for (int parameter = 0; parameter < table.size(); ++parameter) {
    const at::Tensor& tensor = table.tensors[parameter];
    if (find_tag(tensor) || is_deferred(tensor)) continue;
    own[parameter] = {hash_of(tensor.detach().contiguous().view({-1})), tensor.grad().defined()};
  }
  const auto all = old_.shards().world_all_gather_object(kShardAgain, own);
  for (int parameter = 0; parameter < table.size(); ++parameter) {
    const auto differs = [&](auto& of) { return of[parameter].hash != all[0][parameter].hash; };
    const auto trained = [&](auto& of) { return of[parameter].has_gradient; };
    if (std::ranges::none_of(all, differs) || std::ranges::none_of(all, trained)) continue;
    fail("parameter '", table.names[parameter].front(),
         "' is new, and the ranks have made gradients from different values of it; give it to "
         "optimizer.add_param_group before its first pass, or initialise it from one seed");
  }
}

Locations Handover::locations() const {
  return old_.shards().store().policy().locations;
}

void Handover::write_weights(Shards& shards, std::vector<bool>& written) {
  for (const auto& [before, now] : places_) {
    // A parameter that is frozen for now keeps its master weight.
    if (old_.weights().has_master(before))
      shards.store().ensure_low_bits(shards.layout().parameters()[now].unit);
  }
  for (const auto& [before, now] : places_) {
    written[now] = true;
    if (!old_.weights().is_empty(before))
      shards.store().write_weights(now, exact_weights(old_.shards(), old_.weights(), before));
  }
  old_.gradients().detach();
}

void Handover::move_unit(const Layout::Unit& unit, Runtime& to,
                         const std::set<std::string>& without_moments) {
  FusedOptimizer& fused = *from_.optimizer().fused;
  ShardedModel& model = to.model();
  const bool keeps_gradients = from_.policy().why_gradients_are_hidden() == nullptr;
  for (const int before : unit.parameters) {
    const auto found = places_.find(before);
    if (found == places_.end()) continue;
    const int now = found->second;
    model.table().stepped[now] = old_.table().stepped[before];
    model.weights().set_changed(now, old_.weights().has_changed(before));
    if (!without_moments.contains(model.name(now))) {
      FusedOptimizer::State state{fused.progress(before).step};
      for (int moment = 0; moment < fused.progress(before).moments; ++moment)
        state.moments.push_back(fused.read_moment(before, moment));
      to.optimizer().fused->write_state(now, state);
    }
    if (!keeps_gradients || !old_.shards().reducer().has(before)) continue;
    // Every rank brings the whole, as the gradient is the mean over ranks.
    model.gradients().resume(
        now, old_.weights().unflatten(before, read_gradient(old_.shards(), before)));
  }
}

void Handover::finish(Runtime& to, const std::set<std::string>& without_moments) {
  Residency& residency = old_.weights().residency();
  for (const auto& [before, now] : places_) {
    if (lies_in(old_.weights().user_tensor(before), residency.storage(before)))
      residency.detach(before);
  }
  for (int before = 0; before < old_.table().size(); ++before) {
    // The program may still hold a parameter that has left the model, and even bring it back.
    const at::Tensor& tensor = old_.weights().user_tensor(before);
    if (to.model().table().find(tensor) || !lies_in(tensor, residency.storage(before))) continue;
    old_.weights().give_back(before,
                             old_.weights().unflatten(before, old_.weights().read_shards(before)));
  }
  Manifest counts;
  counts.progress = from_.optimizer().clipper.progress();
  counts.precision = from_.config().given.precision;
  to.optimizer().clipper.resume(counts);
  to.checkpointer()->take_over(*from_.checkpointer());
  to.unfused()->take_over(*from_.unfused(), places_);

  ShardStore& store = old_.shards().store();
  for (int unit = 0; unit < std::ssize(store.layout().units()); ++unit) {
    move_unit(store.layout().units()[unit], to, without_moments);
    to.model().gradients().send_taken();
    old_.shards().world_barrier(kShardAgain);
    store.finish_writes();
    for (int kind = 0; kind <= static_cast<int>(StateKind::kLargestMoment); ++kind)
      store.release(static_cast<StateKind>(kind), unit);
  }
  // The gradients that new parameters have made already.
  to.model().gradients().flush();
}

}  // namespace aliquot
