// What a call of an operator changes.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "graph/arguments.h"

namespace aliquot {

/// Batch normalisation writes its statistics, and most of its schemas do not say so.
bool is_updated_statistic(const c10::FunctionSchema& schema, Arguments arguments, size_t position);

/// The one that it draws from, if it is a random operator.
std::optional<at::Generator> generator_of(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace aliquot
