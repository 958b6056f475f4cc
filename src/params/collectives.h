// The program's own calls of torch.distributed, in which a rank may wait for the others.
#pragma once

#include "dispatch/watcher.h"

namespace aliquot {

/// A rank that blocks in one has no more gradients until its partners join it, and they must not
/// wait for any.
void announce_collective(const OperatorCall& call);

/// Runs it. On an accelerator, a collective first waits on the host for its other ranks: a kernel
/// that waited for them could keep this rank from launching the transfers that they still need.
void run_collective(const OperatorCall& call);

}  // namespace aliquot
