#pragma once

// A tiled tensor that no rank shares, such as large one-hot labels, must be equal on all of them.
// Hashing its elements would compute it whole, so the calls and tensors that made it are hashed.

#include "dispatch/layer.h"

namespace aliquot {

/// Runs a primitive that has no shared operand, and notes how it made its tiled results.
void run_noting_lineage(Call& call, const Next& next);

/// A hash, as a tensor, for each operand of `call` that is tiled and not shared.
std::vector<at::Tensor> lineage_of_operands(const Call& call);

}  // namespace aliquot
