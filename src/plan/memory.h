// Predicts a rank's memory from the Layout that the engine allocates from.
#pragma once

#include "base/kinds.h"
#include "base/layout.h"
#include "base/policy.h"

namespace aliquot {

/// Bytes of model state on `rank` in a step with one backward pass, for an optimizer that keeps
/// `moments` fp32 numbers a parameter.
Footprint predict_state(const Layout& layout, const Policy& policy, int rank, int moments);

/// What every rank holds under plain data parallelism: fp32 weights, gradients and moments.
Footprint predict_data_parallel(const Layout& layout, int moments);

/// The most bytes of gathered weights that are kept, beyond those that an operator is using.
int64_t gather_budget(const Layout& layout);

/// The most bytes of gradients that wait to be summed, beyond the one that backward just made.
int64_t gradient_budget(const Layout& layout);

/// Bytes that pass through a rank beside its state: gradients on their way to their owners and,
/// if weights are `fetched` from other ranks, gathered units.
int64_t predict_transient(const Layout& layout, const Policy& policy, bool fetched);

}  // namespace aliquot
