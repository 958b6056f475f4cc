#include "engine/offload.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "base/sizes.h"
#include "io/direct_file.h"
#include "memory/resident.h"
#include "model/agreement.h"

namespace aliquot {

Locations locations_of(const Config& config, at::Device device) {
  Locations locations = config.offload.value_or(Locations());
  for (Location* each : {&locations.weights, &locations.gradients, &locations.optimizer}) {
    if (*each == Location::kHost && !has_host_tier(device)) *each = Location::kDevice;
  }
  return locations;
}

int64_t device_headroom(at::Device device, int64_t held_before) try {
  if (device.is_cpu()) return INT64_MAX;
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  const auto [free, total] = allocator.getMemoryInfo(device.index());
  const int64_t own = allocator.getDeviceStats(device.index()).reserved_bytes[0].current;
  // The context is there already. NCCL's buffers, kernels' code and the allocator's holes are not.
  const auto size = static_cast<int64_t>(total);
  const int64_t overhead = std::min(512 * kMiB, size / 16) + size / 32;
  return std::max<int64_t>(1, static_cast<int64_t>(free) + own - held_before - overhead);
} catch (const c10::NotImplementedError&) {
  return INT64_MAX;
}

int64_t share_of_host(const Mesh& mesh, const ShardStore& store, int64_t wants,
                      const std::string& call) {
  if (store.device().is_cpu()) return INT64_MAX;
  struct Claim {
    int64_t wants = 0;
    /// The state waits on the host while the example runs, and that memory is not lost.
    int64_t holds = 0;
    int64_t free = 0;
  };
  const Claim own{std::max<int64_t>(wants, 1),
                  store.tiers().account(Location::kHost)->ledger->held().total(),
                  available_bytes()};
  const std::vector<Claim> all = mesh.job().all_gather_object(call, own);
  Claim host{.free = INT64_MAX};
  for (const int rank : mesh.world().hosts().local_ranks(mesh.world().rank())) {
    host = {host.wants + all[rank].wants, host.holds + all[rank].holds,
            std::min(host.free, all[rank].free)};
  }
  // Pinned pages cannot be swapped out, so the rest of the host needs some to be left.
  constexpr double kUsable = 0.9;
  return static_cast<int64_t>(kUsable * static_cast<double>(host.free + host.holds) *
                              static_cast<double>(own.wants) / static_cast<double>(host.wants));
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
