// Checks that ranks agree, and makes their buffers do so.
#pragma once

#include "model/spec.h"
#include "shard/shards.h"

namespace aliquot {

uint64_t hash_fingerprint(const std::vector<std::string>& fingerprint);

/// Collective. `hashes` has each rank's `hash_fingerprint`. If they differ, throws on all ranks
/// with the first line that does.
void require_agreement(const Communicator& subgroup, const std::string& call,
                       const std::vector<uint64_t>& hashes,
                       const std::vector<std::string>& fingerprint);
/// Collective over the job. Exchanges the hashes itself.
void require_agreement(Shards& shards, const std::string& call,
                       const std::vector<std::string>& fingerprint);

/// Collective. Runs `body`, and gives on all ranks what it threw on the first rank
/// where it did.
std::optional<std::string> first_error(Shards& shards, const Communicator& ranks,
                                       const std::string& call, const std::function<void()>& body);
/// Collective over the job.
inline std::optional<std::string> first_error(Shards& shards, const std::string& call,
                                              const std::function<void()>& body) {
  return first_error(shards, shards.mesh().job(), call, body);
}

/// Collective over the job. Runs `body`, and if it throws on any rank, all throw a `Kind` with
/// `preface` before the message.
template <class Kind = Error>
void run_collectively(Shards& shards, const std::string& call, const std::function<void()>& body,
                      std::string_view preface = "") {
  if (const auto problem = first_error(shards, call, body)) fail<Kind>(preface, *problem);
}

/// Collective over a shard group, after its ranks have agreed on `describe_buffers`. All take its
/// first rank's buffers. With `all_replicas`, all HSDP shard groups take the first group's.
void copy_buffers_from_leader(Shards& shards, const NamedTensors& buffers, bool all_replicas);
/// Collective over the job, after the ranks have agreed on `describe_buffers`. With `in_step_group`
/// it is over the step group, whose ranks take its first rank's.
void copy_buffers_from_rank_0(Shards& shards, const NamedTensors& buffers, const std::string& call,
                              bool in_step_group = false);

}  // namespace aliquot
