// The places where a budget may put a model's state.
#pragma once

#include "engine/blueprint.h"
#include "pipeline/executor.h"
#include "solver/budget.h"

namespace aliquot {

/// Where model state is while the example runs: where training would take the least memory, so that
/// profiling takes no more than training will.
Locations locations_to_measure_in(const Blueprint& blueprint, const Layout& layout);

/// Collective. From near to far. `step_bytes` is what the step policy holds beside the state.
std::vector<StateOption> state_options(Executor& executor, const Blueprint& blueprint,
                                       int64_t step_bytes);

}  // namespace aliquot
