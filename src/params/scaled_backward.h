// Loss scaling for backward passes that the program starts with no scale of its own.
#pragma once

#include "dispatch/pass_context.h"

namespace aliquot {

/// Runs the pass, with the loss scale if it goes through an fp16 model that is being trained. Only
/// that model's shards get scaled gradients: hooks, other leaves and the result get true ones.
TensorList run_scaled(const BackwardCall& call);

/// Call with a `loss` that may be about to start a backward pass. If that pass is scaled and the
/// loss is not finite, the step is skipped, whatever the gradients are.
void watch_loss(const at::Tensor& loss);

/// Installed while an fp16 model is being trained. Calls `watch_loss` when autograd makes a seed.
class LossLayer final : public Layer {
 public:
  LossLayer();

  void run(Call& call, const Next& next) override;
};

/// The current context, for backward passes that start from gradients which carry `scale` already.
PassContext scaled_pass_context(double scale);

}  // namespace aliquot
