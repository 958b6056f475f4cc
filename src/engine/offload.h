// From the options to where model state lives.
#pragma once

#include "aliquot/options.h"
#include "shard/shards.h"

namespace aliquot {

/// What `offload` and `offload_optimizer` ask for. "host" is the device itself for a CPU model.
Locations locations_of(const Options& options, at::Device device);

/// Collective over the job. Takes the disk space that training with `locations` needs, so that a
/// full disk or a folder that cannot be used shows before anything has changed. Throws OptionError
/// on all ranks.
void set_disk_aside(Shards& shards, Locations locations, int moments, const std::string& call);

/// Fills in `memory`, the traffic with the disk, and the time waited for tiers.
void report_tiers(const Store& store, Stats& stats);

}  // namespace aliquot
