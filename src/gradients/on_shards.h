// The operators on `.grad` that need no whole gradient. Each function gives false, with nothing
// done, for a call that it does not cover.
#pragma once

#include "dispatch/call.h"

namespace aliquot {

/// Vector norms of whole gradients. Those of half-precision ones are in fp32.
bool take_norms_on_shards(Call& call);

/// GradScaler's check and unscaling.
bool unscale_on_shards(Call& call);

/// Pointwise operators that write to whole gradients, foreach ones included.
bool edit_on_shards(Call& call);

}  // namespace aliquot
