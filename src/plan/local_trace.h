#pragma once

#include "plan/model_trace.h"

namespace aliquot {

/// The traced pass as one rank runs it under the `context` and `experts` of `config`. Every
/// operator is taken to have a rule, and every expert to get as many tokens. Throws OptionError.
ModelTrace local_trace(const ModelTrace& model, const Config& config);

/// Whether `context` would split anything.
bool has_sample_to_split(const ModelTrace& model);

}  // namespace aliquot
