#pragma once

#include "internals/engine.h"
#include "params/gradients.h"

namespace aliquot {

/// Gradient accumulation fusion, as in Megatron: the backward pass from `seeds` accumulates linear
/// layers' weight gradients inside the matmul, which spares each a tensor and a pass over memory.
/// Applied only where no bit changes and no hook would miss the gradient. The graph is then good
/// for that pass alone.
void fuse_gradient_accumulation(const Seeds& seeds, Gradients& gradients);

}  // namespace aliquot
