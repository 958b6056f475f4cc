#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "internals/keys.h"

namespace aliquot {

/// While it lives, this thread's operators are plain ones, whatever modes the program has set.
class OwnOperators {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  Unintercepted plain_;
  NoAutocast exact_;
};

}  // namespace aliquot
