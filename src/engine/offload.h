// Where the options put model state, and what the device, the host and the disk have free for it.
#pragma once

#include "config/config.h"
#include "shard/shards.h"

namespace aliquot {

/// What `offload` and `offload_optimizer` ask for. "host" is the device itself for a CPU model.
Locations locations_of(const Config& config, at::Device device);

/// The most that a rank's tensors can take on an accelerator beyond `held_before`. No limit for a
/// CPU, or where the device does not tell its size.
int64_t device_headroom(at::Device device, int64_t held_before);

/// Collective. What an accelerator's rank may hold in its host's memory: the ranks of a host divide
/// what is free in proportion to the state that each `wants` there. No limit for a CPU.
int64_t share_of_host(const Mesh& mesh, const ShardStore& store, int64_t wants,
                      const std::string& call);

/// Collective over the job. Reserves the disk space that training with `locations` needs, so that a
/// full disk or a folder that cannot be used shows before anything has changed. Throws OptionError
/// on all ranks.
void reserve_disk_space(Shards& shards, Locations locations, int moments, const std::string& call);

}  // namespace aliquot
