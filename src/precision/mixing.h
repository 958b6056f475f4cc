// Lets fp32 inputs and buffers meet half-precision weights, with no edit to the model.
#pragma once

#include <ATen/core/function_schema.h>

#include "dispatch/operators.h"
#include "internals/arguments.h"

namespace aliquot {

/// Casts the arguments, differentiably, if their floating-point types differ in a way that the
/// operator would refuse. `weight` is the type of the first prepared parameter among them.
void unify_types(Mixing mixing, Arguments arguments, std::optional<at::ScalarType> weight);

/// Makes an operator that is given fp16 tensors compute, and give its result, in fp32, unless the
/// call names a type.
void widen_fp16(const c10::FunctionSchema& schema, Arguments arguments);

}  // namespace aliquot
