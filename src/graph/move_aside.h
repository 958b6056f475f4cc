#pragma once

#include <ATen/core/Generator.h>

namespace aliquot {

/// Moves `generator` to a stream of its own, one that another `signature` would not lead to.
/// `initial_seed()` stays what it was.
void move_aside(at::Generator generator, const std::string& signature);

}  // namespace aliquot
