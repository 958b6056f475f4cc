// What becomes of a traced pass when its large tensors exist only as tiles. It follows the rules of
// src/tiles with whole tensors in place of tiles, and so knows nothing of halos.
#pragma once

#include "plan/model_trace.h"

namespace aliquot {

struct TiledPass {
  /// Something that happens to a stored tensor.
  struct Event {
    enum class Kind : uint8_t { kWrite, kRead, kFree };

    Kind kind = Kind::kWrite;
    int tensor = 0;
    int64_t bytes = 0;
    /// Of all the stored tensors that its sweep reads and writes.
    int64_t swept = 0;
  };

  /// The bytes that go to the tier and come back, if `cached` bytes of pages stay in memory.
  int64_t traffic(int64_t cached) const;

  /// The pass with its tiled values at 0 bytes, and each call's time where its work is done.
  ModelTrace model;
  int64_t tile_bytes = 0;
  int64_t divided_operators = 0;
  /// The most that stored tiles take: in all; and at each forward call, and in its backward.
  int64_t stored_bytes = 0;
  std::array<std::vector<int64_t>, 2> stored_at = {};
  std::vector<Event> events = {};
  /// What the largest operator that has no tiling rule needs at once, and its call.
  std::pair<int64_t, int> undivided = {0, 0};
};

/// What tiling needs beside the ordinary tensors.
int64_t least_workspace(int64_t tile_bytes);

TiledPass tile_pass(const ModelTrace& model, int64_t tile_bytes, const Hardware& hardware);

}  // namespace aliquot
