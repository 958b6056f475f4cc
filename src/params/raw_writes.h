// Writes through NumPy arrays to weights that each rank has whole, outside `gathered`. No operator
// reveals them, and they land in that rank's own copy.
#pragma once

#include "params/weights.h"

namespace aliquot {

/// Makes edits of those fp16 `parameters` that are no longer the rounding of their master weights.
void draft_raw_writes(Shards& shards, Weights& weights, const std::set<int>& parameters);

/// Collective. Throws on all ranks if their copies of one of `parameters` differ.
void require_equal_copies(Shards& shards, Weights& weights, const Assembly& assembly,
                          const std::set<int>& parameters, const std::string& call);

}  // namespace aliquot
