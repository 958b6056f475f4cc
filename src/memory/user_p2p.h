// A user's own send or receive holds up its stream until the other rank joins it. That rank may
// first need weights from this one, so no stream of the engine's may queue behind it. Collectives
// need none of this, as they are launched only when all their ranks have come.
#pragma once

#include <atomic>

#include "internals/streams.h"

namespace aliquot {

inline std::atomic<bool> user_p2p_pending = false;

/// A user's send or receive is being queued on an accelerator. The program may make any stream wait
/// for it, at any time.
inline void expect_user_p2p() {
  user_p2p_pending = true;
}

/// Called after a sync point, when every rank has joined the sends and receives before it.
inline void forget_user_p2p() {
  user_p2p_pending = false;
}

/// The current stream's point, for another stream to wait for. Blocks first if a user's send or
/// receive may still be pending.
inline StreamPoint point_past_user_p2p(c10::Device device) {
  if (user_p2p_pending) synchronize(device);
  return StreamPoint(device);
}

}  // namespace aliquot
