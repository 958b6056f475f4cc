// Random operators' generators.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "internals/arguments.h"

namespace aliquot {

/// The generator that a call of `op` draws from, if that is a random operator.
std::optional<at::Generator> generator_of(const c10::OperatorHandle& op, ConstArguments arguments);

/// Moves `generator` to a stream of its own, one that another `signature` would not lead to.
/// `initial_seed()` stays what it was.
void move_aside(at::Generator generator, const std::string& signature);

}  // namespace aliquot
