// A sketch as the ranks of a pipeline run it.
#pragma once

#include "pipeline/stage_plan.h"
#include "plan/shares.h"
#include "schedule/simulate.h"

namespace aliquot {

/// One micro-batch's pass through one stage.
struct StageWork {
  /// Its forward calls.
  Range calls;
  std::vector<int> backward_calls = {};
  /// Of its operators alone.
  PassTimes seconds = {0, 0, 0};
  /// By the stage that they go to: activations, or gradients.
  std::map<int, int64_t> sent = {};
  /// The gradients that later stages send to it.
  int64_t returning_bytes = 0;
  /// Among tensor-parallel ranks: bytes, of which those that are gathered count half, and how many
  /// sums.
  int64_t summed_forward = 0;
  int64_t summed_backward = 0;
  int sums = 0;
  /// What it holds between the halves of its backward pass: its products' inputs and gradients.
  int64_t halfway_bytes = 0;
  /// What it makes for later stages, and keeps until its backward pass.
  std::vector<int> offered = {};
};

std::vector<StageWork> divide_into_stages(const Sketch& sketch, const Shares& shares,
                                          const StagePlan& plan);

/// What a Probe would find on a rank that runs `stages`, one after the other.
struct RankPass {
  Trace trace;
  /// By operator.
  std::vector<int> calls;
  std::vector<double> backward_seconds;
};

/// A rank that is `recomputing` keeps its part of each sum, and fetches the rest again.
RankPass pass_through(const Sketch& sketch, const Shares& shares,
                      const std::vector<const StageWork*>& stages, int tensor, bool recomputing);

}  // namespace aliquot
