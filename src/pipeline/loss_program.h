#pragma once

#include <functional>

#include "aliquot/loss.h"

namespace aliquot {

/// The user's program, for one micro-batch.
struct LossProgram {
  std::function<Loss()> run;
  /// Throws what leaves it early, in its language.
  std::function<void()> leave;
};

}  // namespace aliquot
