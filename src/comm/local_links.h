// Unix sockets from rank 0 to the other ranks of its host. They have no name in the file system,
// so nothing is left behind, and both ends check that the other belongs to the same user.
#pragma once

#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/interface.h"

namespace aliquot {

/// Sockets by peer. Rank 0 has one for every other rank, and those have one for rank 0.
using LocalLinks = std::vector<Descriptor>;

/// Collective. Gives nothing, on every rank, unless all share one host and network namespace.
std::optional<LocalLinks> link_local_ranks(int rank, int size, const AllGather& all_gather);

/// Collective. Hands rank 0's `file` to every rank.
Descriptor share_file(const LocalLinks& links, int rank, Descriptor file, Seconds timeout);

}  // namespace aliquot
