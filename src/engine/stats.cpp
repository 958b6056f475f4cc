#include "engine/stats.h"

namespace aliquot {

Stats collect_stats(const ShardedModel& model, GradientClipper& clipper, ActivationManager* manager,
                    const Preparation& preparation, int64_t step_bytes) {
  clipper.wait_for_norm();
  Shards& shards = model.shards();
  const ShardStore& store = shards.store();
  Stats stats = clipper.stats();
  stats.transport = preparation.transport;
  stats.peak_bytes = store.ledger()->peak();

  Footprint predicted = predict_step(store.layout(), store.policy(), store.rank(),
                                     preparation.moments, shards.setting())
                            .device;
  predicted[Kind::kBuffers] += step_bytes;
  stats.predicted = predicted.by_name();
  stats.data_parallel = preparation.data_parallel.by_name();
  stats.plan = preparation.arranged.stages.explanation;

  if (const Fetcher* fetcher = model.weights().residency().fetcher()) {
    stats.gathered_bytes = fetcher->bytes();
    stats.peak_gathered_bytes = fetcher->peak_bytes();
  }
  const Traffic traffic = shards.transport().traffic() + model.mesh()->usage().traffic;
  stats.hosts = model.mesh()->world().hosts().count();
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
  if (manager != nullptr) {
    stats.seconds["recompute"] = manager->recomputing.seconds;
    on_device["activations"] = manager->account->held().total();
    stats.peak_activation_bytes = manager->account->peak();
  }
  if (const std::optional<Fit>& fit = preparation.fit) {
    stats.plan += (stats.plan.empty() ? "" : "\n") + fit->explanation;
    stats.predicted = fit->predicted;
    stats.peak_bytes += manager->meter.peak() + fit->uncounted;
  }
  for (const auto& [kind, bytes] : stats.predicted) stats.predicted_peak_bytes += bytes;
  return stats;
}

}  // namespace aliquot
