#pragma once

#include "plan/model_trace.h"

namespace aliquot {

inline constexpr int64_t kFewestParametersPlanned = 10'000;
inline constexpr int64_t kMostParametersPlanned = 10'000'000'000'000;

/// A GPT of the usual proportions with exactly that many parameters, and a micro-batch for it.
/// Throws OptionError.
ModelSource transformer_of(int64_t parameters, const PlanOptions& options);

}  // namespace aliquot
