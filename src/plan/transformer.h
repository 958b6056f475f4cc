#pragma once

#include "plan/model_trace.h"

namespace aliquot {

inline constexpr int64_t kFewestParametersPlanned = 10'000;
inline constexpr int64_t kMostParametersPlanned = 10'000'000'000'000;

/// The sizes of a GPT whose head is tied to its embedding.
struct Proportions {
  int64_t width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  /// The width of its MLPs, which have two matrices.
  int64_t hidden = 0;
  int64_t vocabulary = 0;
  /// The parameters that are left over.
  int64_t rest = 0;
};

/// The usual ones for that many parameters. Throws OptionError.
Proportions proportions_of(int64_t parameters);

/// A GPT of the usual proportions with exactly that many parameters, and a micro-batch for it.
/// Throws OptionError.
ModelSource transformer_of(int64_t parameters, const PlanOptions& options);

}  // namespace aliquot
