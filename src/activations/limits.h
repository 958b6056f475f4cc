#pragma once

#include "memory/meter.h"
#include "tiles/workspace.h"

namespace aliquot {

/// A budget, as it is enforced.
struct MemoryLimits {
  /// What may be allocated beside the tensors that `meter` counts; negative if there are too many.
  int64_t free_beside(const Meter& meter) const;
  /// The same bounds for tiles, while `free_bytes` can tell what is free.
  tiles::Workspace::Bounds for_tiles(std::function<int64_t()> free_bytes) const;

  at::Device device = at::kCPU;
  int64_t budget = INT64_MAX;
  /// What `budget` leaves for a pass's tensors, and for all that the process has on the device.
  int64_t tensors = INT64_MAX;
  int64_t process = INT64_MAX;
  /// The bytes of model state that are still to be allocated. May be null.
  std::function<int64_t()> state_to_come = nullptr;
};

}  // namespace aliquot
