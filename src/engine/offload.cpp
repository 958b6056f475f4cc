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

}  // namespace aliquot
