// Fills the shards from files. Each rank reads only what it updates.
#pragma once

#include "checkpoint/tensors.h"
#include "shard/shards.h"

namespace aliquot {

/// The ranges of `source` that `restore` will read.
std::vector<Range> ranges_to_restore(const ShardStore& store, int parameter, const Shape& order,
                                     const Source& source);

/// Sets this rank's part of a parameter's master weights, or of a moment. `order` is the shards'.
void restore(ShardStore& store, StateKind state_kind, int parameter, const Shape& order,
             const Source& source, const Scratch& scratch);

/// Collective; call it straight after the sync point that follows restoring. All-gathers the
/// restored weights where ranks keep them whole, which is complete by the next sync point.
void share_restored_weights(Shards& shards);

}  // namespace aliquot
