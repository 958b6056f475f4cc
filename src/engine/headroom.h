// What an accelerator and its host really have free, whatever the `memory` option says.
#pragma once

#include "comm/mesh.h"
#include "shard/shard_store.h"

namespace aliquot {

/// The most that a rank's tensors can take on an accelerator beyond `held_before`. No limit for a
/// CPU, or where the device does not tell its size.
int64_t device_headroom(at::Device device, int64_t held_before);

/// Collective. What an accelerator's rank may hold in its host's memory: the ranks of a host divide
/// what is free in proportion to the state that each `wants` there. No limit for a CPU.
int64_t share_of_host(const Mesh& mesh, const ShardStore& store, int64_t wants,
                      const std::string& call);

}  // namespace aliquot
