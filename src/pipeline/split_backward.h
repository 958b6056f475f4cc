// The split backward of zero-bubble schedules: input gradients (dI), and later the weights' (dW).
#pragma once

#include "internals/engine.h"
#include "internals/nodes.h"

namespace aliquot {

/// Runs dI: computes the gradients that reach the nodes for which `is_input` holds, and leaves out
/// the matmuls that only weight gradients need. `run_backward` on the result is dW.
Seeds run_backward_input(Seeds seeds, const std::function<bool(const Node&)>& is_input);

}  // namespace aliquot
