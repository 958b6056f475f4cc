// Carries edits between the data groups that hold copies of a parameter; see shard/copies.h.
#pragma once

#include "params/edits.h"

namespace aliquot {

/// What one rank has changed since the last meeting.
struct RankEdits {
  EditReports drafts;
  /// Those that its data group has merged already.
  std::vector<int> merged = {};

  auto fields() { return std::tie(drafts, merged); }
};

/// Collective, once each data group has merged its edits. `all` is by place in the assembly. Throws
/// on all ranks by the rules of `merge_edits`.
void spread_edits(Shards& shards, Weights& weights, const Assembly& assembly,
                  const std::vector<RankEdits>& all, bool trained, const std::string& call);

}  // namespace aliquot
