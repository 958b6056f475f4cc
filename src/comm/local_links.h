// Unix sockets between the ranks of one host. They have no name in the file system,
// so nothing is left behind, and both ends check that the other belongs to the same user.
#pragma once

#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/interface.h"

namespace aliquot {

/// Sockets by peer; closed for a rank that is not linked to this one.
using LocalLinks = std::vector<Descriptor>;

/// Collective. Links this rank to `peers`, which must each list it too. Gives nothing, on every
/// rank, unless all share one host and network namespace.
std::optional<LocalLinks> link_local_ranks(int rank, int size, const std::vector<int>& peers,
                                           const AllGather& all_gather);

/// Collective. Hands rank 0's `file` to every rank; all must be linked to rank 0.
Descriptor share_file(const LocalLinks& links, int rank, Descriptor file, Seconds timeout);

}  // namespace aliquot
