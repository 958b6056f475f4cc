#pragma once

#include "schedule/program.h"

namespace aliquot {

/// A step ends with each stage waiting for the next one's last gradients. So a worker's last
/// backward pass is halved, and sends them before it makes its weights'. The order of passes stays.
Program hasten_last_gradients(Program program);

}  // namespace aliquot
