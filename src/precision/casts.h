// Lets fp32 inputs and buffers mix with half-precision weights, with no edit to the model.
#pragma once

#include "dispatch/layer.h"

namespace aliquot {

/// Casts the arguments by the operator's CastRule, differentiably, if it would refuse their mix of
/// floating-point dtypes. `weight` is the dtype of the first parameter among them.
void cast_arguments(Call& call, std::optional<at::ScalarType> weight);

/// Applies `cast_arguments` to every call.
class CastLayer final : public Layer {
 public:
  CastLayer() : Layer(Place::kCast, Interest::kMixedDtypes) {}

  void run(Call& call, const Next& next) override;
};

/// Makes the program's calls that would overflow fp16 compute, and give their result, in fp32, as
/// autocast does, unless the call names a dtype.
class AutocastFp32Layer final : public Layer {
 public:
  AutocastFp32Layer() : Layer(Place::kAutocastFp32) {}

  void run(Call& call, const Next& next) override;
};

}  // namespace aliquot
