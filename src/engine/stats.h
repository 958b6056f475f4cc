#pragma once

#include "activations/manager.h"
#include "engine/arrange.h"
#include "engine/fit.h"
#include "step/clipper.h"

namespace aliquot {

/// What `prepare_runtime` has decided and predicted.
struct Preparation {
  Arranged arranged;
  std::string transport;
  /// What plain data parallelism would hold.
  Footprint data_parallel;
  /// fp32 values of optimizer state for each weight.
  int moments = 0;
  /// Empty without a budget.
  std::optional<Fit> fit = std::nullopt;
};

/// Waits for the last step's norm. `manager` may be null, and `step_bytes` are a step's own
/// buffers.
Stats collect_stats(const ShardedModel& model, GradientClipper& clipper, ActivationManager* manager,
                    const Preparation& preparation, int64_t step_bytes);

}  // namespace aliquot
