#pragma once

#include <deque>

#include "schedule/lower.h"
#include "schedule/warm_up.h"

namespace aliquot {

/// The endless programs of an asynchronous schedule, a piece at a time. Micro-batches are numbered,
/// and versions counted, from the start or the last drain. PipeDream's pieces join into the same
/// programs however the micro-batches are divided among the calls.
class AsyncSchedule {
 public:
  /// With `vertical_sync`, PipeDream's stages use the latest version that has learnt from no more
  /// micro-batches than the first stage's. Throws OptionError.
  AsyncSchedule(Schedule schedule, PipelineShape shape, bool vertical_sync);

  /// By worker: all that can be done, with no worker left waiting, once `count` more micro-batches
  /// have come. For 2BW they are one batch. Throws Error if it cannot take that many. That includes
  /// all their forward passes, and the last stage's backward passes but for a round of PipeDream's
  /// that is not yet full. Gradients may be received for a pass of a later piece.
  std::vector<Program> feed(int64_t count);
  /// By worker: the remaining work on the micro-batches fed so far. The schedule then starts anew.
  std::vector<Program> drain();

  int64_t fed() const { return fed_; }
  /// No forward pass at `pipeline_rank` that is still to be handed out uses an earlier version.
  int64_t oldest_version(int pipeline_rank) const;

 private:
  /// A round whose forward passes have been handed out, and whose backward passes have not.
  struct Owed {
    int64_t first = 0;
    int64_t end = 0;
    bool updates = true;
  };

  Orders take_micro_batch();
  Orders take_batch(int64_t count);
  /// Appends the backward passes of the pipeline rank's oldest rounds, until `kept` are owed.
  void repay(int pipeline_rank, size_t kept, Orders& orders);

  Schedule schedule_;
  PipelineShape shape_;
  bool vertical_sync_;
  /// By pipeline rank.
  std::vector<Lead> leads_;
  std::vector<std::deque<Owed>> owed_;
  int64_t fed_ = 0;
  /// Of 2BW: how many batches have come, and the rounds of the latest.
  int64_t batches_ = 0;
  size_t latest_rounds_ = 0;
};

}  // namespace aliquot
