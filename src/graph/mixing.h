// Lets fp32 inputs and buffers meet half-precision weights, with no edit to the model.
#pragma once

#include "graph/arguments.h"
#include "graph/operators.h"

namespace aliquot {

/// Casts the arguments, differentiably, if their floating-point types differ in a way that the
/// operator would refuse. `weight` is the type of the first prepared parameter among them.
void unify_types(Mixing mixing, Arguments arguments, std::optional<at::ScalarType> weight);

}  // namespace aliquot
