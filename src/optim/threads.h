// How many threads an accelerator's update takes when it runs on the CPU.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "base/launch.h"

namespace aliquot {

/// torchrun sets OMP_NUM_THREADS=1 for ranks that share a host, whose cores then idle. In that one
/// case a rank takes its share of the `allowed` cores; otherwise it keeps torch's `current` count.
inline int offloaded_update_threads(int current, int allowed, const Environment& environment) {
  const int ranks = std::atoi(environment("LOCAL_WORLD_SIZE").value_or("1").c_str());
  if (current > 1 || ranks < 2 || environment("OMP_NUM_THREADS") != "1") return current;
  return std::max(1, allowed / ranks);
}

}  // namespace aliquot
