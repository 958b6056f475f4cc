#pragma once

#include <functional>

#include "aliquot/loss.h"

namespace aliquot {

/// The user's program, for one micro-batch.
struct LossProgram {
  std::function<Loss()> run;
  /// Throws the exception, in the program's language, that unwinds `run` where a stage ends.
  std::function<void()> leave;
};

}  // namespace aliquot
