// What unfused optimizers take in memory. Their state is a guess: two moments for each weight.
#pragma once

#include "step/owners.h"
#include "step/step_bytes.h"

namespace aliquot {

/// Room for one parameter's tensors, however large it is, and for several small ones'.
int64_t pager_capacity(const ShardedModel& model, const Owners& owners,
                       const std::vector<OptimizerSpec>& optimizers);

StepBytes predict_unfused_steps(const ShardedModel& model, const Owners& owners,
                                const std::vector<OptimizerSpec>& optimizers);

/// Rank 0 says which of `optimizers` run whole on every rank, why, and what that costs.
void announce_whole_optimizers(const ShardedModel& model,
                               const std::vector<OptimizerSpec>& optimizers);

}  // namespace aliquot
