#pragma once

namespace aliquot {

/// Installs, for good, the two layers that see the program's own calls of torch.distributed.
///
/// A rank that blocks in one has no more gradients until its partners join it, so it tells them not
/// to wait for any. On an accelerator, a collective also waits on the host for its other ranks: a
/// kernel that waited for them could keep this rank from launching transfers that they still need.
void intercept_user_collectives();

}  // namespace aliquot
