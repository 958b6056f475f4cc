// A tensor-parallel parameter as the program sees it: tagged as non-local, with the global shape.
#pragma once

#include "params/sharded_params.h"
#include "tensor/sharded_tensor.h"

namespace aliquot {

struct SplitWeight {
  std::shared_ptr<ShardedParams> params;
  int parameter = 0;
  /// The local shard requires a gradient only if the view given to `find` does.
  ShardedTensor sharded;

  /// Nothing unless `view` lies in a sharded parameter of this pipeline rank.
  static std::optional<SplitWeight> find(const at::Tensor& view);

  /// Whether a gradient may go straight to the local shard, as nothing on its way would look at it.
  bool can_bypass(const at::Tensor& view) const;
  /// Collective. An all-gathered copy of `view`, whose gradient flows back to `view`.
  at::Tensor gather(const at::Tensor& view) const;
  /// Bumps the parameter's version, after its local shard has been written.
  void note_write() const;
};

/// Collective. Runs a call that has sharded weights on all-gathered copies of them, and keeps the
/// local shards of those that it writes.
void run_with_whole_weights(Call& call);

}  // namespace aliquot
