// [Note: regions]
// A region is code that autograd runs as one node, and that may hand any tensor to a kernel which
// reads or writes its memory with no operator: a custom Function, a compiled graph (which runs as
// one) or a checkpointed function. The layers see the operators inside a region, but not all that
// it does. So the weights that a region is given are unsharded around it (params/held_weights.h),
// tensor parallelism all-gathers its inputs, no pipeline cut lies inside one, and what it may have
// written is never recomputed (internals/raw_access.h).
#pragma once

#include <cstdint>

namespace aliquot {

/// Tells apart the regions that this thread may be in during a forward pass. 0 outside them.
uint64_t current_region();

/// Whether the code that is running may be a custom Function's, forward or backward.
bool in_custom_function();

/// Whether the running operator was called by the program, as opposed to one of autograd's own
/// backward formulas. A checkpointed function that runs again in backward counts as the program.
bool in_programs_code();

}  // namespace aliquot
