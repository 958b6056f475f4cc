#pragma once

#include "shard/shards.h"

namespace aliquot {

/// A run of one parameter that this rank updates.
struct Piece {
  int span = 0;
  int bucket = 0;
  Range range;
  /// The gradient is the stored values times this.
  double factor = 1;
};

/// This rank's pieces of a parameter, of at most `most` elements each. For use inside a step, once
/// the gradients are reduced and, if the optimizer is not sharded, all-gathered.
inline std::vector<Piece> own_pieces(Shards& shards, int parameter, int64_t most) {
  const ShardStore& store = shards.store();
  std::vector<Piece> pieces;
  for (const int span : shards.layout().parameters()[parameter].spans) {
    const Range held = store.held(store.policy().optimizer, span);
    for (const Range range : split(held, std::min(most, held.size()))) {
      pieces.push_back({span, shards.layout().spans()[span].bucket, range,
                        shards.reducer().sum_of(span).factor});
    }
  }
  return pieces;
}

/// The piece's weights, with their low bits if they have any.
inline Lease lease_weights(const ShardStore& store, const Piece& piece, Access access,
                           at::Device where) {
  const bool wide =
      store.has(StateKind::kWeightsLowBits, store.layout().buckets()[piece.bucket].unit);
  return store.lease(StateKind::kWeights, wide, piece.bucket, piece.range, access, where);
}

/// The parameter must have a gradient.
inline Lease lease_gradients(Shards& shards, const Piece& piece, at::Device where) {
  const bool gathered = shards.store().policy().optimizer == Placement::kWhole;
  const bool wide =
      !gathered && shards.reducer().sum_of(piece.span).state == Reducer::State::kWidened;
  return shards.store().lease(gathered ? StateKind::kLocal : StateKind::kGradients, wide,
                              piece.bucket, piece.range, Access::kRead, where);
}

}  // namespace aliquot
