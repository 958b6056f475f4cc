// Where the options put model state.
#pragma once

#include "config/config.h"
#include "shard/shards.h"

namespace aliquot {

/// What `offload` and `offload_optimizer` ask for. "host" is the device itself for a CPU model.
Locations locations_of(const Config& config, at::Device device);

/// Collective over the job. Reserves the disk space that training with `locations` needs, so that a
/// full disk or a folder that cannot be used shows before anything has changed. Throws OptionError
/// on all ranks.
void reserve_disk_space(Shards& shards, Locations locations, int moments, const std::string& call);

}  // namespace aliquot
