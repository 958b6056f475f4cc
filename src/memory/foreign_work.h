// A collective of the program's own holds up its stream until the other ranks join it. They may
// first need weights from this rank, so no stream of the engine's may queue behind one.
#pragma once

#include "memory/streams.h"

namespace aliquot {

/// One is being queued on an accelerator. Unless it is `asynchronous`, it holds up the current
/// stream and no other.
void expect_foreign_work(c10::Device device, bool asynchronous);
/// All ranks have met, so all have joined those that came before.
void forget_foreign_work();

/// Of the current stream, for another to wait for. Waits itself if one may still be in the way.
StreamPoint point_past_foreign_work(c10::Device device);

}  // namespace aliquot
