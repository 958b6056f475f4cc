#include "engine/runtime.h"

#include "checkpoint/preemption.h"
#include "engine/offload.h"
#include "internals/nodes.h"
#include "internals/storage.h"
#include "memory/resident.h"
#include "model/agreement.h"
#include "params/weight_locks.h"
#include "tiles/context_group.h"

namespace aliquot {

int& EngineScope::depth() {
  thread_local int open = 0;
  return open;
}

void refuse_nested_call(const std::string& call) {
  if (EngineScope::depth() == 0 && torch::autograd::get_current_graph_task_id() < 0) return;
  fail(call,
       " was called in the middle of a backward pass or of another of Aliquot's calls, where the "
       "state is half changed; call it between steps, and for a signal use save_if_preempted");
}

Runtime::Runtime(Config config, Preparation preparation, ShardedModel model,
                 const std::vector<OptimizerSpec>& optimizers, bool all_have_kernels,
                 const std::shared_ptr<Tier>& swap_tier)
    : config_(std::move(config)),
      preparation_(std::move(preparation)),
      model_(std::move(model)),
      optimizer_(model_, optimizers,
                 {config_.max_grad_norm, std::ssize(optimizers), all_have_kernels}),
      policy_(make_step_policy(model_, optimizer_, config_.step)),
      passes_(model_, *policy_, preparation_.arranged, config_, swap_tier),
      view_(model_, optimizer_, *policy_, preparation_.arranged.arrangement.placements),
      checkpointer_(model_, optimizer_, *policy_, view_,
                    {config_.given.stage, config_.given.precision, passes_.manager() != nullptr}) {}

StepBytes Runtime::step_bytes() const {
  StepBytes bytes = optimizer_.unfused.step_bytes();
  bytes.resident += policy_->buffer_bytes();
  bytes.offloaded += policy_->buffer_bytes();
  return bytes;
}

std::vector<ParameterGroup> Runtime::checked_groups(const OptimizerSpec& optimizer) {
  const OptimizerTraits traits = traits_of(optimizer);
  if (std::ranges::count(compatible_, traits) == 0) {
    check_compatibility(config_.given, {.optimizer = traits});
    compatible_.push_back(traits);
  }
  return model_.table().groups_of(optimizer);
}

void Runtime::step(const OptimizerSpec& optimizer, const NamedTensors& buffers) {
  const EngineScope scope;
  const WeightWriteLock alone;
  policy_->step({optimizer, checked_groups(optimizer), buffers});
}

void Runtime::follow_optimizer(std::function<OptimizerSpec()> current) {
  policy_->follow_optimizer(
      [this, current = std::move(current)] { return checked_groups(current()); });
}

void Runtime::materialize(const OptimizerSpec& optimizer, const std::string& call) {
  const EngineScope scope;
  optimizer_.unfused.materialize(optimizer, policy_->reduce_gradients(call, {}), call);
}

void Runtime::write_back() {
  const EngineScope scope;
  const WeightWriteLock alone;
  for (const int parameter : optimizer_.unfused.write_back(UnfusedOptimizer::Purpose::kMethod)) {
    policy_->mark_updated(parameter);
  }
}

at::Tensor Runtime::broadcast_from_owner(const at::Tensor& parameter, const at::Tensor& tensor,
                                         const std::string& call) {
  return unfused()->broadcast(model_.table().index_of(parameter), whole_storage(tensor.storage()),
                              policy_->ranks(), call);
}

std::vector<FusedOptimizer::Progress> Runtime::fused_progress(
    const std::vector<at::Tensor>& parameters) {
  const EngineScope scope;
  const std::string call = "optimizer.state";
  Shards& shards = model_.shards();
  policy_->before_sync(call);
  optimizer_.clipper.wait_for_norm();
  if (policy_->updates_in_background()) shards.barrier(call);
  const std::vector<int> indices = model_.table().indices_of(parameters);
  auto progress = transformed(indices, [&](int each) { return optimizer_.fused->progress(each); });
  if (!model_.mesh()->splits_model()) return progress;
  const Communicator& group = model_.mesh()->step_group();
  require_agreement(
      group, call, shards.all_gather_object(group, call, hash_fingerprint({encode(indices)})),
      transformed(indices,
                  [&](int each) { return concat("'", model_.name(each), "' is looked up"); }));
  const auto all = shards.all_gather_object(group, call, progress);
  for (size_t i = 0; i < indices.size(); ++i)
    progress[i] = all[group.rank_of(shards.local_shard(indices[i]).sources.front())][i];
  return progress;
}

std::vector<int> Runtime::agree_on_signals(const std::vector<int>& signals) {
  const std::string call = "aliquot.save_if_preempted()";
  refuse_nested_call(call);
  const Stopwatch watch(model_.shards().times().wait);
  std::set<int> arrived;
  for (const auto& [ranks, theirs] :
       model_.mesh()->job().all_gather_distinct(call, poll_signals(signals))) {
    arrived.insert(theirs.begin(), theirs.end());
  }
  return {arrived.begin(), arrived.end()};
}

RankLayout Runtime::layout() const {
  const Grid& grid = model_.mesh()->grid();
  const Grid::Place place = model_.mesh()->place();
  const auto rank_on = [&](Dims dims) {
    const Axis* axis = model_.mesh()->find(dims);
    return axis != nullptr ? axis->rank() : 0;
  };
  return {.data_rank = grid.data_rank(place),
          .data_size = grid.data_size(),
          .pipeline_rank = place.pipeline_rank,
          .pipeline_size = grid.pipeline_ranks(),
          .tensor_rank = place.tensor,
          .tensor_size = grid.tensor,
          .context_rank = rank_on(Dims::kContext),
          .context_size = grid.context,
          .expert_rank = rank_on(Dims::kExpert),
          .expert_size = grid.experts};
}

bool Runtime::can_hold(const std::vector<at::Tensor>& parameters) {
  const ShardStore& store = model_.shards().store();
  const Communicator& world = model_.mesh()->world();
  const at::Device device = store.device();
  int64_t room = device.is_cpu()
                     ? available_bytes() / std::ssize(world.hosts().local_ranks(world.rank()))
                     : device_headroom(device, resident_bytes(device));
  if (const std::optional<Fit>& fit = preparation_.fit; fit && config_.memory)
    room = std::min(room, *config_.memory - store.ledger()->held().total() - fit->uncounted);
  for (const at::Tensor& parameter : parameters)
    room -= 2 * static_cast<int64_t>(parameter.nbytes());
  return room >= 0;
}

bool Runtime::keep_gathered(bool keep) {
  const EngineScope scope;
  Residency& residency = model_.weights().residency();
  if (residency.fetcher() == nullptr || (keep && !can_hold(model_.table().tensors))) return false;
  return residency.keep_gathered(keep);
}

Stats Runtime::stats() {
  optimizer_.clipper.wait_for_norm();
  Shards& shards = model_.shards();
  const ShardStore& store = shards.store();
  Stats stats = optimizer_.clipper.stats();
  stats.transport = preparation_.transport;
  stats.peak_bytes = store.ledger()->peak();

  StepPrediction step = predict_step(store.layout(), store.policy(), store.rank(),
                                     preparation_.moments, shards.setting());
  step.device[Kind::kBuffers] += step_bytes().on_device(store.policy().locations);
  stats.predicted = step.device.by_name();
  stats.data_parallel = preparation_.data_parallel.by_name();
  stats.plan = preparation_.arranged.stages.explanation;
  if (const auto& experts = preparation_.arranged.experts; !experts.empty()) {
    stats.plan += concat(stats.plan.empty() ? "" : "\n", "experts: those of ",
                         list_some(transformed(experts, &ExpertModule::name), 3));
  }

  if (const Fetcher* fetcher = model_.weights().residency().fetcher()) {
    stats.gathered_bytes = fetcher->bytes();
    stats.peak_gathered_bytes = fetcher->peak_bytes();
  }
  const Traffic traffic = shards.traffic() + model_.mesh()->usage().traffic;
  stats.hosts = model_.mesh()->world().hosts().count();
  stats.bytes_sent = traffic.sent;
  stats.bytes_within_host = traffic.sent - traffic.between_hosts;
  stats.bytes_between_hosts = traffic.between_hosts;
  stats.bytes_received = traffic.received;
  stats.collectives = traffic.collectives;
  const PhaseTimes& times = shards.times();
  for (const PhaseTotal* total : {&times.gather, &times.reduce, &times.wait, &times.update})
    stats.seconds[total->name] = total->seconds;

  const TierAccount& host = *store.tiers().account(Location::kHost);
  const TierAccount& disk = *store.tiers().account(Location::kDisk);
  BytesByKind& on_device = stats.memory[store.tiers().has(Location::kHost) ? "device" : "host"];
  on_device = store.ledger()->held().by_name();
  if (host.ledger->peak() > 0) stats.memory["host"] = host.ledger->held().by_name();
  if (disk.ledger->peak() > 0) stats.memory["disk"] = disk.ledger->held().by_name();
  stats.disk_bytes_read = disk.bytes_read;
  stats.disk_bytes_written = disk.bytes_written;
  stats.seconds["offload"] = host.waited.seconds + disk.waited.seconds;
  stats.seconds["recompute"] = 0;
  ActivationManager* const manager = passes_.manager();
  if (manager != nullptr) {
    stats.seconds["recompute"] = manager->recomputing.seconds;
    on_device["activations"] = manager->account->held().total();
    stats.peak_activation_bytes = manager->account->peak();
  }
  if (manager != nullptr && manager->tiler) {
    const tiles::Workspace& workspace = *manager->tiler->workspace();
    on_device["activations"] += workspace.cache.bytes();
    stats.divided_operators = workspace.divided_operators;
    stats.undivided_operators = workspace.undivided_operators;
    stats.peak_tiled_bytes = workspace.cache.peak_stored_bytes();
    if (workspace.context) stats.gathering_operators = workspace.context->gathering_operators();
  }
  if (const std::optional<Fit>& fit = preparation_.fit) {
    stats.plan += (stats.plan.empty() ? "" : "\n") + fit->explanation;
    stats.predicted = fit->predicted;
    stats.peak_bytes += manager->meter.peak() + fit->uncounted;
  }
  for (const auto& [kind, bytes] : stats.predicted) stats.predicted_peak_bytes += bytes;
  return stats;
}

}  // namespace aliquot
