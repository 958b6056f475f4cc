// A send or a receive of the program's own holds up its stream until the other rank joins it. That
// rank may first need weights from this one, so no stream of the engine's may queue behind it.
// Collectives need none of this, as they are launched only when all their ranks have come.
#pragma once

#include "internals/streams.h"

namespace aliquot {

/// One is being queued on an accelerator. The program may make any stream wait for it, at any time.
void expect_foreign_work();
/// All ranks have met, so all have joined those that came before.
void forget_foreign_work();

/// Of the current stream, for another to wait for. Waits itself if one may still be in the way.
StreamPoint point_past_foreign_work(c10::Device device);

}  // namespace aliquot
