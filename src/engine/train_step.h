#pragma once

#include "aliquot/loss.h"
#include "engine/runtime.h"

namespace aliquot {

/// Throws unless it is one number.
void check_loss(const at::Tensor& loss);

/// Collective. One whole step over this rank's `micro_batches`, which may be none: clears the
/// gradients, runs forward and backward for each, calls `step`, and clears them again. Gives the
/// mean loss over all ranks.
double train_step(Runtime& runtime, size_t micro_batches,
                  const std::function<Loss(size_t)>& loss_of, const std::function<void()>& step);

}  // namespace aliquot
