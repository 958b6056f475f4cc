// The calls that run whole batches through a model.
#pragma once

#include "engine/runtime.h"
#include "pipeline/executor.h"

namespace aliquot {

/// Collective. One whole step over this rank's micro-batches, which may be none: clears the
/// gradients, runs forward and backward for each, calls `step`, and clears them again. Gives the
/// mean loss over all ranks. Under an asynchronous schedule it calls `step` as that says.
double train_step(Runtime& runtime, Work work, const std::function<void()>& step);

/// Collective. Forward passes alone, with no gradients.
double eval_step(Runtime& runtime, const Work& work);

/// Collective if an asynchronous schedule has passes in flight, which it finishes. It must come
/// before anything looks at the model's state.
void drain(Runtime& runtime, const std::function<void()>& step, const std::string& call);

}  // namespace aliquot
