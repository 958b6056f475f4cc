// A user's own send or receive holds up its stream until the other rank joins it. That rank may
// first need weights from this one, so no stream of the engine's may queue behind it. Collectives
// need none of this, as they are launched only when all their ranks have come.
#pragma once

#include <atomic>

#include "internals/streams.h"

namespace aliquot {

/// Set as a user's send or receive is queued on an accelerator, since the program may make any
/// stream wait for it at any time. Cleared after a sync point of the job, when every rank has
/// joined it.
inline std::atomic<bool> user_p2p_pending = false;

/// The current stream's point, for another stream to wait for. Blocks first if a user's send or
/// receive may still be pending.
inline StreamPoint point_past_user_p2p(c10::Device device) {
  if (user_p2p_pending) synchronize(device);
  return StreamPoint(device);
}

}  // namespace aliquot
