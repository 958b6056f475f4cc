#include "model/sharded_model.h"

#include <ATen/ops/empty.h>

#include <set>

#include "activations/manager.h"
#include "model/agreement.h"
#include "params/weight_locks.h"

namespace aliquot {
namespace {

/// What each rank sends to a sync point.
struct SyncMessage {
  uint64_t fingerprint = 0;
  RankEdits edits;
  /// Parameters that the rank may have written through NumPy.
  std::set<int> exposed = {};
  bool has_gradients = false;
  bool losses_finite = true;
  bool out_of_memory = false;

  auto fields() {
    return std::tie(fingerprint, edits, exposed, has_gradients, losses_finite, out_of_memory);
  }
};

std::set<int> units_of(const Layout& layout, const std::vector<int>& parameters) {
  std::set<int> units;
  for (const int parameter : parameters) units.insert(layout.parameters()[parameter].unit);
  return units;
}

bool gathers_after_update(const ShardStore& store, int unit) {
  return store.policy().optimizer != Placement::kWhole &&
         store.placement(StateKind::kWeights, unit) == Placement::kWhole;
}

/// A memory budget may have offloaded the weights, and then they are read from their tier.
bool is_gathering_late(const ShardStore& store) {
  return store.policy().overlap_param_gather && !store.is_offloaded(StateKind::kWeights);
}

/// For work that throws on a shard group's ranks, while the other groups would wait for them.
void ending_job_on_error(const Mesh& mesh, const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    if (!mesh.is_flat()) mesh.world().sequencer().abandon(error.what());
    throw;
  }
}

}  // namespace

SyncReport ShardedModel::synchronize(const Communicator& ranks, const std::string& call,
                                     const std::vector<std::string>& fingerprint) {
  for (const SyncListener* listener : listeners_) listener->before_sync(call);
  return agree_and_merge(ranks, call, fingerprint);
}

SyncReport ShardedModel::agree_and_merge(const Communicator& ranks, const std::string& call,
                                         const std::vector<std::string>& fingerprint) {
  end_pass();
  if (weights().edits().is_open() && mesh_->splits_model()) {
    fail(call,
         " was called inside aliquot.gathered(), where a model with pipeline= or tensor= has only "
         "copies of its weights; call it after the block");
  }
  const WeightWriteLock alone;
  weights().notice_raw_edits();
  std::set<int> exposed = weights().numpy().take_exposed();
  for (const SyncListener* listener : listeners_) {
    if (!listener->copies_are_equal(ranks)) exposed.clear();
  }
  for (const int parameter : exposed) weights().edits().notice_array_write(parameter);
  const SyncMessage own{
      hash_fingerprint(fingerprint),
      {report_edits(weights()), weights().edits().take_merged(), weights().edits().take_touched()},
      exposed,
      gradients().any_taken(),
      gradients().faults().losses_were_finite(),
      gradients().faults().ran_out_of_memory()};
  const auto messages = shards().all_gather_distinct(ranks, call, own);
  const auto each_ranks = [&](auto member) { return transformed(by_rank(messages), member); };
  std::vector<RankEdits> edits;
  bool agreed = true;
  SyncReport report;
  for (const auto& [senders, message] : messages) {
    const int sender = ranks.job_ranks()[senders.front()];
    if (message.has_gradients && !report.with_gradients) report.with_gradients = sender;
    if (!message.losses_finite && !report.with_bad_loss) report.with_bad_loss = sender;
    if (message.out_of_memory && !report.out_of_memory) report.out_of_memory = sender;
    exposed.insert(message.exposed.begin(), message.exposed.end());
    agreed = agreed && message.fingerprint == own.fingerprint;
    if (!message.edits.buffered.empty() || !message.edits.merged.empty())
      edits.push_back(message.edits);
  }
  for (SyncListener* listener : listeners_) listener->on_arrival();
  if (!agreed) require_agreement(ranks, call, each_ranks(&SyncMessage::fingerprint), fingerprint);
  for (SyncListener* listener : listeners_) listener->on_edits(edits);
  if (!edits.empty()) merge_and_spread(ranks, each_ranks(&SyncMessage::edits), call);
  params_->allow_merging_early(true);
  weights().numpy().require_equal_copies(ranks, exposed, call);
  for (SyncListener* listener : listeners_) listener->after_sync();
  return report;
}

void ShardedModel::merge_and_spread(const Communicator& ranks, const std::vector<RankEdits>& edits,
                                    const std::string& call) const {
  const auto buffered_at = [&](int rank) { return edits[ranks.rank_of(rank)].buffered; };
  const auto of_group = c10::fmap(shards().communicator().job_ranks(), buffered_at);
  const bool trained = gradients().any_taken();
  ending_job_on_error(*mesh_, [&] {
    merge_edits(shards(), weights(), of_group, trained, call);
    spread_edits(shards(), weights(), ranks, edits, trained, call);
  });
}

SyncReport ShardedModel::flush_and_synchronize(const Communicator& ranks, const std::string& call,
                                               const std::vector<std::string>& fingerprint) {
  for (const SyncListener* listener : listeners_) listener->before_sync(call);
  gradients().flush();
  return agree_and_merge(ranks, call, fingerprint);
}

void ShardedModel::finish_gradients(const std::string& call) const {
  ending_job_on_error(*mesh_, [&] { gradients().finish(call); });
}

void ShardedModel::announce_cleared_gradients() const {
  gradients().announce_clears();
  shards().communicator().sequencer().enqueue({RequestKind::kFence, 0, "zero_grad()"});
}

bool ShardedModel::owns(int parameter) const {
  const int owner = shards().layout().unit_of(parameter).owner;
  return shards().local_shard(parameter).held &&
         (owner < 0 || owner == shards().communicator().rank());
}

std::map<int, Sequencer::WorkHandle> ShardedModel::all_gather_gradients(
    const std::vector<int>& parameters) const {
  std::map<int, Sequencer::WorkHandle> handles;
  if (shards().store().policy().optimizer != Placement::kWhole) return handles;
  for (const int unit : units_of(shards().layout(), parameters))
    handles[unit] = shards().all_gather(StateKind::kGradients, StateKind::kLocal, unit);
  return handles;
}

void ShardedModel::start_publishing(int unit) {
  const ShardStore& store = shards().store();
  if (!gathers_after_update(store, unit) || is_gathering_late(store)) return;
  shards().all_gather_weights(unit);
  published_.insert(unit);
}

void ShardedModel::publish_weights(const std::vector<int>& parameters, const std::string& call) {
  const ShardStore& store = shards().store();
  std::set<int> units = units_of(shards().layout(), parameters);
  std::erase_if(units, [&](int unit) { return !gathers_after_update(store, unit); });
  for (const int unit : std::exchange(published_, {})) units.erase(unit);
  // Every rank's shards must be ready for one-sided reads, and a sync point waits for all work.
  shards().barrier(call);
  for (const int unit : units) shards().all_gather_weights(unit);
  if (!units.empty() && !is_gathering_late(store)) shards().barrier(call);
  weights().refresh(parameters);
}

at::Tensor ShardedModel::full_tensor(int parameter, const std::function<at::Tensor()>& local,
                                     const std::string& call) const {
  const at::Tensor& meta = weights().user_meta(parameter);
  if (!mesh_->splits_model()) return weights().unflatten(parameter, local());
  const LocalShard& shard = shards().local_shard(parameter);
  const bool source = shard.counted && shards().communicator().rank() == 0;
  const std::vector<at::Tensor> all =
      mesh_->step_group().all_gather(source ? local() : at::empty({0}, meta.options()), call);
  const Communicator& group = mesh_->step_group();
  const auto parts =
      c10::fmap(shard.sources, [&](int holder) { return all[group.rank_of(holder)]; });
  if (shard.split.is_whole()) return parts.front().as_strided(meta.sizes(), meta.strides());
  return shard.join(parts);
}

at::Tensor ShardedModel::full_weights(int parameter, const std::string& call) const {
  const auto local = [&] { return exact_weights(shards(), weights(), parameter); };
  return full_tensor(parameter, local, call);
}

}  // namespace aliquot
