// Divides a traced step among the stages of a pipeline.
#pragma once

#include "pipeline/stage_plan.h"
#include "plan/tensor_shares.h"
#include "schedule/simulate.h"

namespace aliquot {

/// One micro-batch's pass through one stage.
struct StageWork {
  /// The stage's forward calls.
  Range calls;
  std::vector<int> backward_calls = {};
  /// Compute alone, without communication.
  PassTimes seconds = {0, 0, 0};
  /// Bytes of activations or gradients, by the stage that they go to.
  std::map<int, int64_t> sent = {};
  /// Bytes of the gradients that later stages send back.
  int64_t returning_bytes = 0;
  /// Bytes that tensor-parallel ranks all-reduce in forward. An all-gather counts half.
  int64_t summed_forward = 0;
  /// Bytes that tensor-parallel ranks all-reduce in backward. An all-gather counts half.
  int64_t summed_backward = 0;
  /// The number of all-reduces in forward.
  int sums = 0;
  /// Bytes that go to the ranks which share the sample, in forward and in backward.
  std::array<int64_t, 2> sent_in_context = {};
  /// Bytes of tokens that travel in forward, and as many in backward; and their layers.
  int64_t sent_to_experts = 0;
  int expert_layers = 0;
  /// What a split backward holds between dI and dW: its matmuls' inputs and gradients.
  int64_t split_backward_bytes = 0;
  /// The values that go to later stages, and are kept until the backward pass.
  std::vector<int> outputs = {};
};

std::vector<StageWork> divide_into_stages(const ModelTrace& model, const TensorShares& shares,
                                          const StagePlan& plan);

/// What the profiler would find on a rank that runs `stages`, one after the other.
struct RankPass {
  Trace trace;
  /// By operator: its call in the traced step.
  std::vector<int> calls;
  /// By operator: the time of its backward.
  std::vector<double> backward_seconds;
};

/// A rank that is `recomputing` keeps its shard of each all-reduce's result, and regathers it.
RankPass pass_through(const ModelTrace& model, const TensorShares& shares,
                      const std::vector<const StageWork*>& stages, int tensor, bool recomputing);

}  // namespace aliquot
