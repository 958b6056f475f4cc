#pragma once

#include <algorithm>

#include "schedule/program.h"

namespace aliquot {

/// A step ends with each stage waiting for the next one's last gradients. So this splits a worker's
/// last backward pass, and sends the inputs' gradients (dI) before it computes the weights' (dW).
/// The order of passes stays.
inline Program hasten_last_gradients(Program program) {
  using enum Action::Kind;
  const auto last = std::ranges::find_if(program.rbegin(), program.rend(), &Action::is_joint);
  if (last == program.rend() || last->kind != kBackward || last->stage == 0) return program;
  last->kind = kBackwardInput;
  program.push_back({kBackwardWeight, last->stage, last->micro_batch});
  return program;
}

}  // namespace aliquot
