// The options that shrink model state further: `moments` and `update_in_backward`.
#pragma once

#include "engine/spec.h"

namespace aliquot {

/// Both throw OptionError. The second gives what the ranks must agree on.
void check_lean_options(const Options& options);
std::vector<std::string> lean_facts(const ModelSpec& model, const Options& options);

/// Throws OptionError unless they suit the optimizer as it now stands.
void check_lean_optimizer(const OptimizerSpec& optimizer, const Options& options);

}  // namespace aliquot
