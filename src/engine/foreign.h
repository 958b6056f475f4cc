#pragma once

#include "graph/binding.h"

namespace aliquot {

/// Collective, inside a step. Runs an optimizer that the engine has no kernel for.
///
/// While `step` runs, each parameter that this rank owns shows its whole fp32 master weight and has
/// its whole gradient; the others have no gradient, so the optimizer keeps no state for them. Gives
/// the parameters that may have changed, on any rank.
std::vector<int> run_foreign_optimizer(Binding& binding, const std::vector<int>& parameters,
                                       const std::function<void()>& step, const std::string& call);

}  // namespace aliquot
