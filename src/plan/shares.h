#pragma once

#include "plan/sketch.h"

namespace aliquot {

/// What the first tensor-parallel rank, which has the most, does and holds of a sketch. It takes
/// every operator to have a rule, so that nothing is gathered.
struct Shares {
  /// Parts of the whole, by call and by value.
  std::vector<double> calls;
  std::vector<double> values;
  /// By forward call: the bytes that the ranks sum in it, and in its backward.
  std::vector<int64_t> summed_forward;
  std::vector<int64_t> summed_backward;
};

Shares shares_of(const Sketch& sketch, const std::vector<Split>& splits);

}  // namespace aliquot
