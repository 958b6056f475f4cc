#pragma once

#include <ATen/core/Tensor.h>

#include "base/layout.h"
#include "base/placement.h"

namespace aliquot {

/// What a shard group holds of a parameter after pipeline and tensor parallelism and before ZeRO,
/// like a DTensor's local tensor. Shard groups are named by their leaders; see [Note: the mesh].
struct LocalShard {
  std::vector<int64_t> whole_shape;
  bool held = true;
  /// No earlier group holds the same elements, so this is the one to save them.
  bool first = true;
  Split split = {};
  int tensor_rank = 0;
  /// The groups that hold the same elements as this one does, or would on their pipeline ranks.
  std::vector<int> replica_leaders = {};
  /// The `replica_leaders` in this rank's step group, with which it all-reduces gradients.
  std::vector<int> step_leaders = {};
  /// The first groups of the step group that hold it: one, or one for each tensor rank.
  std::vector<int> sources = {};
  /// Whether this group is one of the `sources`, and so counts it in a gradient norm.
  bool counted = true;

  bool is_whole() const { return held && split.is_whole(); }
  bool is_shared() const { return held && step_leaders.size() > 1; }
  /// The local shape, which has no elements unless the parameter is `held`.
  std::vector<int64_t> shape() const;

  /// This rank's part of `whole`; a view where that can be. The parameter must be `held`.
  at::Tensor take(const at::Tensor& whole) const;
  /// A tensor-parallel parameter's whole tensor, new, from each tensor rank's flat part.
  at::Tensor join(const std::vector<at::Tensor>& parts) const;
};

/// By parameter, for one job rank. `specs` are the whole parameters'.
std::vector<LocalShard> local_shards_at(const Arrangement& arrangement,
                                        const std::vector<ParameterSpec>& specs, int rank);

/// The layout of the shard group of `rank`. Parameters have the same indices on all ranks.
Layout layout_at(const Arrangement& arrangement, std::vector<ParameterSpec> specs, int rank,
                 std::optional<int64_t> unit_bytes, Cut cut, Interconnect interconnect);

}  // namespace aliquot
