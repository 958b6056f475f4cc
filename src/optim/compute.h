// Runs the update's arithmetic on numbers that are at hand, by whichever kernels their device has.
#pragma once

#include <array>

#include "shard/arithmetic.h"

namespace aliquot {

struct UpdateOperands {
  Update update;
  Values weights;
  Values gradients;
  std::array<at::Tensor, 3> moments = {};
  /// Where they begin in their parameter.
  int64_t origin = 0;
};

/// All are on one device. Gives each one's sums under Rule::kLambMeasure, which waits for the
/// device. `factor` is undefined, or as DeviceKernels::update has it.
std::vector<Squares> compute_updates(const std::vector<UpdateOperands>& all,
                                     const at::Tensor& factor);

}  // namespace aliquot
