// What the options for hosts and slow links allow, and what they make of the grid.
#pragma once

#include "base/grid.h"
#include "engine/spec.h"

namespace aliquot {

/// Seats the ranks, and makes the islands. Throws OptionError.
void place_on_hosts(Grid& grid, const Hosts& hosts, const Options& options);
/// Before that: about how many pipelines shard one copy of the state.
int ranks_that_shard(const Options& options, const Grid& grid, const Hosts& hosts);

}  // namespace aliquot
