// Writes a plan as a table and as JSON.
#pragma once

#include <set>

#include "plan/model_trace.h"

namespace aliquot {

/// What a plan was made for.
struct PlanInputs {
  const ModelSource& source;
  const ModelTrace& model;
  const Hardware& hardware;
  const PlanOptions& options;
  /// What a rank needs beside a forecast's peak.
  int64_t overhead_bytes;
  /// Why kinds of layout were left out.
  std::set<std::string> notes;
};

/// A count to three figures, such as "7.5B".
std::string format_count(int64_t count);

/// Fills in each layout's `call`, and the plan's `text` and `json`.
void present(Plan& plan, const PlanInputs& inputs);

}  // namespace aliquot
