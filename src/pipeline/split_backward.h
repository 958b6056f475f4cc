// The split backward of zero-bubble schedules: input gradients (dI), and later the weights' (dW).
#pragma once

#include "internals/engine.h"

namespace aliquot {

/// Runs dI: computes the gradients for earlier stages, and leaves out the matmuls that only weight
/// gradients need. `run_backward` on the result is dW.
Seeds run_backward_input(Seeds seeds);

}  // namespace aliquot
