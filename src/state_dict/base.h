// Which frozen parameters a checkpoint leaves to its base. See [Note: a base].
#pragma once

#include "model/sharded_model.h"
#include "model/state.h"

namespace aliquot {

/// Collective. Those of the frozen `entries` that `hints` finds in the base with the same values.
Manifest::Base find_base(ShardedModel& model, const std::vector<StateEntry>& entries,
                         const BaseHints& hints);

/// Collective. The parameters that already have the values which `saved` leaves to `base`.
std::set<int> holding_base(ShardedModel& model, const std::vector<const Manifest::Entry*>& saved,
                           const Manifest::Base& base);

}  // namespace aliquot
