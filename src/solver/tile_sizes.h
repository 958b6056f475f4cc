// How large tiles are under a budget.
#pragma once

#include <vector>

#include "base/sizes.h"

namespace aliquot {

inline constexpr int64_t kSmallestTileBytes = kMiB;

/// For a pass that has `room` for its tensors. Nine tiles' worth is the workspace, and the rest is
/// for the tensors that are too small to tile.
inline int64_t tile_size_for(int64_t room) {
  constexpr int64_t kTilesInRoom = 16;
  return std::max(room / kTilesInRoom / kMiB * kMiB, kSmallestTileBytes);
}

/// Under context parallelism with no budget.
inline int64_t context_tile_size(bool on_cpu) {
  return (on_cpu ? 32 : 256) * kMiB;
}

/// The size beyond which a weight is tiled too. `unit_bytes` is the Layout's.
inline int64_t tiled_weight_size(int64_t tile_bytes, int64_t unit_bytes) {
  return std::max(2 * tile_bytes, unit_bytes);
}

/// From that size down to the smallest.
inline std::vector<int64_t> tile_sizes_to_try(int64_t room) {
  std::vector<int64_t> sizes{tile_size_for(room)};
  while (sizes.back() > kSmallestTileBytes)
    sizes.push_back(std::max(sizes.back() / 4, kSmallestTileBytes));
  return sizes;
}

}  // namespace aliquot
