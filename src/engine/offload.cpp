#include "engine/offload.h"

#include "io/direct_file.h"
#include "model/agreement.h"

namespace aliquot {

Locations locations_of(const Config& config, at::Device device) {
  Locations locations = config.offload.value_or(Locations());
  for (Location* each : {&locations.weights, &locations.gradients, &locations.optimizer}) {
    if (*each == Location::kHost && !has_host_tier(device)) *each = Location::kDevice;
  }
  return locations;
}

void reserve_disk_space(Shards& shards, Locations locations, int moments, const std::string& call) {
  // Ranks with other parts of the model may have chosen other locations.
  if (locations.farthest() != Location::kDisk) {
    if (!shards.mesh().is_flat()) run_collectively<OptionError>(shards, call, [] {});
    return;
  }
  ShardStore& store = shards.store();
  Policy policy = store.policy();
  policy.locations = locations;
  // Each state buffer of each unit is rounded up to whole blocks.
  const int64_t bytes =
      predict_step(store.layout(), policy, store.rank(), moments, shards.setting()).disk.total() +
      std::ssize(store.layout().units()) * (3 + moments) * kBlockBytes;
  run_collectively<OptionError>(shards, call, [&] {
    Tier* const disk = store.tier(Location::kDisk);
    if (disk == nullptr) fail("offloading to a disk needs offload_dir");
    disk->set_aside(bytes);
  });
}

void report_tiers(const ShardStore& store, Stats& stats) {
  const Tiers& tiers = store.tiers();
  const TierAccount& host = *tiers.account(Location::kHost);
  const TierAccount& disk = *tiers.account(Location::kDisk);
  stats.memory[tiers.has(Location::kHost) ? "device" : "host"] = store.ledger()->held().by_name();
  if (host.ledger->peak() > 0) stats.memory["host"] = host.ledger->held().by_name();
  if (disk.ledger->peak() > 0) stats.memory["disk"] = disk.ledger->held().by_name();
  stats.disk_bytes_read = disk.bytes_read;
  stats.disk_bytes_written = disk.bytes_written;
  stats.seconds["offload"] = host.waited.seconds + disk.waited.seconds;
}

}  // namespace aliquot
