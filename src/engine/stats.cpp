#include "engine/runtime.h"

namespace aliquot {

Stats Runtime::stats() {
  optimizer_.clipper.wait_for_norm();
  Shards& shards = model_.shards();
  const ShardStore& store = shards.store();
  Stats stats = optimizer_.clipper.stats();
  stats.transport = preparation_.transport;
  stats.peak_bytes = store.ledger()->peak();

  StepPrediction step = predict_step(store.layout(), store.policy(), store.rank(),
                                     preparation_.moments, shards.setting());
  step.device[Kind::kBuffers] += step_bytes();
  stats.predicted = step.device.by_name();
  stats.data_parallel = preparation_.data_parallel.by_name();
  stats.plan = preparation_.arranged.stages.explanation;

  if (const Fetcher* fetcher = model_.weights().residency().fetcher()) {
    stats.gathered_bytes = fetcher->bytes();
    stats.peak_gathered_bytes = fetcher->peak_bytes();
  }
  const Traffic traffic = shards.transport().traffic() + model_.mesh()->usage().traffic;
  stats.hosts = model_.mesh()->world().hosts().count();
  stats.bytes_sent = traffic.sent;
  stats.bytes_within_host = traffic.sent - traffic.between_hosts;
  stats.bytes_between_hosts = traffic.between_hosts;
  stats.bytes_received = traffic.received;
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
  if (const std::optional<Fit>& fit = preparation_.fit) {
    stats.plan += (stats.plan.empty() ? "" : "\n") + fit->explanation;
    stats.predicted = fit->predicted;
    stats.peak_bytes += manager->meter.peak() + fit->uncounted;
  }
  for (const auto& [kind, bytes] : stats.predicted) stats.predicted_peak_bytes += bytes;
  return stats;
}

}  // namespace aliquot
