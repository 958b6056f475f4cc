// The places where a budget may put a model's state.
#pragma once

#include "engine/blueprint.h"
#include "pipeline/executor.h"
#include "solver/budget.h"
#include "step/step_bytes.h"

namespace aliquot {

/// Where model state is while the example runs: where training would take the least memory, so that
/// profiling takes no more than training will.
Locations locations_to_measure_in(const Blueprint& blueprint, const Layout& layout);

/// Collective. From near to far. `step_bytes` is what the step policy holds beside the state.
/// Units over `tiled_over` bytes are taken to be tiled.
std::vector<StateOption> state_options(Executor& executor, const Blueprint& blueprint,
                                       StepBytes step_bytes, int64_t tiled_over);

/// The size beyond which the model's units are tiled, beside tiles of `tile_bytes`; INT64_MAX for
/// 0, and where weights are not fetched as they are in the shards.
int64_t tiled_units_over(const ShardStore& store, int64_t tile_bytes);

}  // namespace aliquot
