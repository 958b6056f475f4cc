// Carries edits between the data-parallel groups that hold copies of a parameter; see
// shard/replica_gradients.h.
#pragma once

#include "params/edits.h"

namespace aliquot {

/// What one rank has changed since the last sync point.
struct RankEdits {
  EditReports buffered;
  /// The parameters whose edits its data-parallel group has merged already.
  std::set<int> merged = {};
  /// See EditBuffer::note_touched.
  std::set<int> touched = {};

  auto fields() { return std::tie(buffered, merged, touched); }
};

/// Collective, once each data-parallel group has merged its edits. `all` is by rank in the process
/// group. Throws on all ranks by the rules of `merge_edits`.
void spread_edits(Shards& shards, Weights& weights, const Communicator& subgroup,
                  const std::vector<RankEdits>& all, bool trained, const std::string& call);

}  // namespace aliquot
