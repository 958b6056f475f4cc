// Loss scaling for a loop that just calls `loss.backward()`.
#pragma once

#include <ATen/core/Tensor.h>

namespace aliquot {

/// `seed` may be about to start a backward pass from `loss`. If it does, and the pass accumulates
/// into an fp16 model's parameters and has no other root, it is scaled. Other leaves get their
/// gradients unscaled, and torch.autograd.grad is left alone.
void watch_seed(const at::Tensor& loss, const at::Tensor& seed);

/// While it lives, backward passes start from gradients that carry `scale` already.
class ScaledAlready {
 public:
  explicit ScaledAlready(double scale);
  ScaledAlready(const ScaledAlready&) = delete;
  ScaledAlready& operator=(const ScaledAlready&) = delete;
  ~ScaledAlready();
};

/// The factor on the gradients of the backward pass that is running.
double backward_scale();

}  // namespace aliquot
