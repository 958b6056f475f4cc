#pragma once

#include <algorithm>

#include "schedule/program.h"

namespace aliquot {

/// A step ends with each stage waiting for the next one's last gradients. So this splits a worker's
/// last backward pass, and sends the inputs' gradients (dI) before it computes the weights' (dW).
/// The order of passes stays.
inline Program hasten_last_gradients(Program program) {
  const auto found = std::find_if(program.rbegin(), program.rend(),
                                  [](const Action& action) { return action.is_joint(); });
  if (found == program.rend() || found->kind != Action::Kind::kBackward || found->stage == 0) {
    return program;
  }
  found->kind = Action::Kind::kBackwardInput;
  program.push_back({Action::Kind::kBackwardWeight, found->stage, found->micro_batch});
  return program;
}

}  // namespace aliquot
