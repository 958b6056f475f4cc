#pragma once

#include "dispatch/call.h"

namespace aliquot {

/// Installs, for good, the two layers that see the program's own calls of torch.distributed.
///
/// A rank that blocks in one has no more gradients until its partners join it, so it tells them not
/// to wait for any. On an accelerator, a collective also waits on the host for its other ranks: a
/// kernel that waited for them could keep this rank from launching transfers that they still need.
void intercept_user_collectives();

/// What errors call a call of torch.distributed.
std::string collective_label(const Call& call);

}  // namespace aliquot
