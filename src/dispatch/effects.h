// What a call of an operator changes.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "internals/arguments.h"

namespace aliquot {

/// As far as the schema says.
bool gives_view(const c10::FunctionSchema& schema);
bool writes_argument(const c10::FunctionSchema& schema, size_t position);

/// Batch normalisation writes its statistics, and most of its schemas do not say so.
bool is_updated_statistic(const c10::FunctionSchema& schema, Arguments arguments, size_t position);

/// The one that it draws from, if it is a random operator.
std::optional<at::Generator> generator_of(const c10::OperatorHandle& op, Arguments arguments);

/// To a stream of its own, and one that another `signature` would not lead to. `initial_seed()`
/// stays what it was.
void move_aside(at::Generator generator, const std::string& signature);

}  // namespace aliquot
