// Reads and edits a shard group's gradients once their reduction is finished. For the training
// thread, while no round can run.
#pragma once

#include <cmath>

#include "shard/shards.h"

namespace aliquot {

/// All that the shard group holds of a gradient, flat and in the `exact_type`. One-sided.
at::Tensor read_gradient(Shards& shards, int parameter);

/// By parameter, over this rank's shard: the sum of the elements' magnitudes to the power `order`,
/// or for an infinite order the largest.
std::vector<double> partial_norms(Shards& shards, double order);

/// Joins two results of `partial_norms`. A NaN stays.
inline double add_partial_norm(double one, double other, double order) {
  const bool adds = !std::isinf(order) || std::isnan(one + other);
  return adds ? one + other : std::max(one, other);
}

/// Changes `values` in place, which are the elements `range` of a flat gradient.
using GradientEdit = std::function<void(const at::Tensor& values, Range range)>;

/// Edits this rank's shard a bucket at a time, in the `exact_type`. All ranks must call it
/// together. With `keeps_overflow` an element that is not finite stays so, for the loss scale to
/// hear of it.
void edit_gradient(Shards& shards, int parameter, const GradientEdit& edit, bool keeps_overflow);

}  // namespace aliquot
