#pragma once

#include "shard/shards.h"

namespace aliquot {

/// A run of one parameter that this rank updates.
struct Piece {
  int bucket = 0;
  Range range;
  Values weights;
  /// The gradient is these numbers times `factor`. Undefined if the parameter has none.
  Values gradients;
  double factor = 1;
};

/// Inside a step, once the gradients are summed and, for a whole optimizer, gathered.
inline std::vector<Piece> own_pieces(Shards& shards, int parameter) {
  const Store& store = shards.store();
  const Layout::Parameter& entry = shards.layout().parameters()[parameter];
  const Placement placement = store.policy().optimizer;
  std::vector<Piece> pieces;
  for (const int span : entry.spans) {
    const Range range = store.held(placement, span);
    if (range.empty()) continue;
    const int bucket = shards.layout().spans()[span].bucket;
    const Reducer::Sum& sum = shards.reducer().sum_of(span);
    Values gradients;
    if (sum.state != Reducer::State::kNone) {
      gradients =
          placement == Placement::kWhole
              ? store.values(Plane::kLocal, false, bucket, range)
              : store.values(Plane::kGradients, sum.state == Reducer::State::kWide, bucket, range);
    }
    const bool wide = store.has(Plane::kWeightsRest, entry.unit);
    pieces.push_back({bucket, range, store.values(Plane::kWeights, wide, bucket, range),
                      std::move(gradients), sum.factor});
  }
  return pieces;
}

}  // namespace aliquot
