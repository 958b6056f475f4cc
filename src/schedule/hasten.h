#pragma once

#include "schedule/program.h"

namespace aliquot {

/// A step ends with each stage waiting for the next one's last gradients. So this splits a worker's
/// last backward pass, and sends the inputs' gradients (dI) before it computes the weights' (dW).
/// The order of passes stays.
Program hasten_last_gradients(Program program);

}  // namespace aliquot
