#pragma once

#include "dispatch/layer.h"

namespace aliquot {

/// Makes `.grad` an ordinary tensor to operators; see [Note: using gradients]. Norms and pointwise
/// edits run on the shards. Any other operator is given a gathered copy, which is written back if
/// it changes that.
class GradientLayer final : public Layer {
 public:
  GradientLayer() : Layer(Place::kGradients, Interest::kWritesAndDescriptors) {}

  void run(Call& call, const Next& next) override;
};

/// GradientAccess::reduce, for each model that has one of `parameters`. A rank that has not used a
/// parameter has no `.grad` for it until then, so code that lists the gradients calls this first.
void reduce_gradients_of(const std::vector<at::Tensor>& parameters, double order);

/// GradientAccess::serve_before, for the process's models, if `call` involves all their ranks: if
/// it has no number of `ranks`, or theirs.
void serve_gradients_before(const std::string& call, std::optional<int> ranks);

}  // namespace aliquot
