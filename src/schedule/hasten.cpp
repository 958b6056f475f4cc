#include "schedule/hasten.h"

#include <algorithm>

namespace aliquot {

Program hasten_last_gradients(Program program) {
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
