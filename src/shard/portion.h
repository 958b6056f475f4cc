// What one rank's data group holds of a parameter, before ZeRO shards that.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/holding.h"
#include "base/layout.h"

namespace aliquot {

/// A data group is known by its leader, the first of its ranks.
struct Portion {
  std::vector<int64_t> whole_shape;
  bool held = true;
  /// No group before this one holds the same elements, so it is the one to count and save them.
  bool first = true;
  Split split = {};
  int tensor_rank = 0;
  /// The groups that hold the same elements as this one does, or would at their positions.
  std::vector<int> copies = {0};
  /// The groups that are `first`: one, or one for each tensor rank.
  std::vector<int> sources = {0};
  /// It is this group's to count in a norm: it is `first`, or the islands step apart.
  bool counted = true;

  bool is_whole() const { return held && split.is_whole(); }
  bool is_shared() const { return held && copies.size() > 1; }
  /// Has no elements unless it is held.
  std::vector<int64_t> shape() const;

  /// This rank's part of `whole`; a view where that can be. It must be held.
  at::Tensor take(const at::Tensor& whole) const;
  /// A new tensor from the flat, contiguous part of each tensor rank. It must be split.
  at::Tensor join(const std::vector<at::Tensor>& parts) const;
};

/// By parameter, for one rank of the job. `specs` are the whole parameters'.
std::vector<Portion> portions_at(const Arrangement& arrangement,
                                 const std::vector<ParameterSpec>& specs, int rank);

/// The layout of that rank's data group. Parameters have the same numbers on all ranks.
Layout layout_at(const Arrangement& arrangement, std::vector<ParameterSpec> specs, int rank,
                 std::optional<int64_t> unit_bytes, Cut cut, bool accelerator);

}  // namespace aliquot
