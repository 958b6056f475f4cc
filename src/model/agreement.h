// Checks that ranks agree, and makes their buffers do so.
#pragma once

#include "model/spec.h"
#include "shard/shards.h"

namespace aliquot {

uint64_t hash_facts(const std::vector<std::string>& facts);

/// Collective. `hashes` has each rank's `hash_facts`. If they differ, throws on all ranks with the
/// first fact that does.
void require_agreement(const Assembly& assembly, const std::string& call,
                       const std::vector<uint64_t>& hashes, const std::vector<std::string>& facts);

/// Collective over the job. Runs `body`, and gives on all ranks what it threw on the first rank
/// where it did.
std::optional<std::string> first_problem(Shards& shards, const std::string& call,
                                         const std::function<void()>& body);

/// The same, but throws that as a `Kind`, after `preface`.
template <class Kind = Error>
void together(Shards& shards, const std::string& call, const std::function<void()>& body,
              std::string_view preface = "") {
  if (const auto problem = first_problem(shards, call, body)) fail<Kind>(preface, *problem);
}

/// Collective, straight after a meeting at which the ranks agreed on the buffers' descriptions. The
/// first is among a data group, and gives all its ranks its first one's buffers; or with
/// `all_islands`, among its like too, and gives them all the first island's.
void copy_buffers_from_leader(Shards& shards, const NamedTensors& buffers, bool all_islands);
void copy_buffers_from_rank_0(Shards& shards, const NamedTensors& buffers, const std::string& call);

}  // namespace aliquot
