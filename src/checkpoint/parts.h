// Between a whole tensor in a file and a tensor-parallel rank's local shard of it. Both count their
// elements in the same `TensorType::order`.
#pragma once

#include "checkpoint/tensors.h"
#include "shard/local_shard.h"

namespace aliquot {

/// The order with the split dimension outermost, in which a local shard is a few long ranges.
Shape split_outermost(const LocalShard& local_shard);

/// Where `range` of the local shard lies in the whole, piece by piece.
std::vector<Range> ranges_in_whole(const LocalShard& local_shard, const Shape& order, Range range);

/// Reads the local shard from `whole`, with at most `kSliceBytes` beside it.
Source part_of(const Source& whole, const LocalShard& local_shard);

}  // namespace aliquot
