// The layout that `memory=` would tile, where none fits without.
#pragma once

#include "plan/step_forecast.h"

namespace aliquot {

struct TiledLayout {
  /// Empty if tiling does not make it fit. `why_not` then has the reason, unless that is the state.
  std::optional<Forecast> forecast = std::nullopt;
  std::string why_not = {};
  /// Where the state is, and what becomes of the activations that are too small to tile.
  Config config = {};
};

/// `whole` has neither pipeline nor tensor parallelism. `configs` are those of one ZeRO stage, with
/// each `offload` from near to far. Like `prepare`, it takes the largest tiles that fit.
TiledLayout search_tiles(const Parallelism& whole, const std::vector<Config>& configs,
                         const std::string& offload_dir);

/// The pictures of a layout that `search_tiles` has found.
Timeline picture_tiles(const Parallelism& whole, const TiledLayout& layout);

}  // namespace aliquot
