// Runs the update's arithmetic on tensors in memory, with whichever kernels their device has.
#pragma once

#include <array>

#include "shard/arithmetic.h"

namespace aliquot {

inline void operator+=(Squares& total, const Squares& more) {
  total = {total.weight + more.weight, total.direction + more.direction};
}

struct UpdateOperands {
  Update update;
  Values weights;
  Values gradients;
  std::array<at::Tensor, 3> moments = {};
  /// The index of the first element in its parameter.
  int64_t origin = 0;
};

/// All operands must be on one device. Under Rule::kLambMeasure it waits for the device, and gives
/// each update's sums. `factor`, if defined, is a clip factor on the device; NaN skips the update.
std::vector<Squares> compute_updates(const std::vector<UpdateOperands>& all,
                                     const at::Tensor& factor);

}  // namespace aliquot
