#pragma once

#include "config/compatibility.h"
#include "engine/spec.h"

namespace aliquot {

OptimizerTraits traits_of(const OptimizerSpec& optimizer);

/// Throws OptionError unless the options suit the optimizer as it now stands.
void check_lean_optimizer(const OptimizerSpec& optimizer, const Options& options);

}  // namespace aliquot
