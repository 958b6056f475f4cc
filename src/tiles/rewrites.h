#pragma once

#include "dispatch/call.h"

namespace aliquot::tiles {

/// If a call on tiled tensors has no rule, but equals other operators that have, runs those above
/// autograd, finishes the call, and gives true.
bool run_as_other_operators(Call& call);

}  // namespace aliquot::tiles
