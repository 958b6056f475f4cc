// Recomputes dropped activations from recorded calls. For use under `values_mutex`.
#pragma once

#include "activations/swapper.h"

namespace aliquot {

/// Before the call runs. `values` has one for each operand, null where its contents do not matter.
std::shared_ptr<Step> record_step(const Call& call, const Operands& operands,
                                  const std::vector<ValuePtr>& values);

/// A storage that holds `value`: from memory, from its tier, or recomputed. Saved activations that
/// are recomputed on the way are held from then on, and counted in `account`.
c10::Storage recall(const ValuePtr& value, Swapper& swapper, Ledger& account);

/// The values that `recall` would have to fetch, in the order in which it would.
std::vector<ValuePtr> swapped_sources(const ValuePtr& value);

}  // namespace aliquot
