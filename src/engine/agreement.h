// Checks that ranks agree, and makes their buffers do so.
#pragma once

#include "engine/spec.h"
#include "shard/shards.h"

namespace aliquot {

uint64_t hash_facts(const std::vector<std::string>& facts);

/// Collective. `hashes` has each rank's `hash_facts`. If they differ, throws on all ranks with the
/// first fact that does.
void require_agreement(const Channel& channel, const std::string& call,
                       const std::vector<uint64_t>& hashes, const std::vector<std::string>& facts);

/// Collective. Runs `body`, and gives on all ranks what it threw on the first rank where it did.
std::optional<std::string> first_problem(Shards& shards, const std::string& call,
                                         const std::function<void()>& body);

/// Collective, straight after a meeting at which the ranks agreed on the buffers' descriptions.
/// Gives every rank rank 0's buffers.
void copy_buffers_from_rank_0(Shards& shards, const NamedTensors& buffers);

}  // namespace aliquot
