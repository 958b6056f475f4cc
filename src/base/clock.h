#pragma once

#include <chrono>

namespace aliquot {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

}  // namespace aliquot
