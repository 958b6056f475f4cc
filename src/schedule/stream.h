#pragma once

#include "schedule/program.h"

namespace aliquot {

/// The endless programs of an asynchronous schedule, a piece at a time. Micro-batches are numbered,
/// and versions counted, from the start or the last drain. PipeDream's pieces join into the same
/// programs however the micro-batches are divided among the calls.
class Stream {
 public:
  Stream(Schedule schedule, PipelineShape shape, bool vertical_sync);

  /// By worker: all that can be done, with no worker left waiting, once `count` more micro-batches
  /// have come. For 2BW they are one batch. Throws Error if it cannot take that many.
  std::vector<Program> feed(int64_t count);
  /// The rest of the work on those that have come. The stream then starts afresh.
  std::vector<Program> drain();

  int64_t fed() const;
  /// No forward pass at `position` that is still to be handed out uses an earlier version.
  int64_t oldest_version(int position) const;

 private:
};

}  // namespace aliquot
