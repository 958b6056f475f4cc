// A plan in words and as data.
#pragma once

#include <set>

#include "plan/sketch.h"

namespace aliquot {

/// What a plan was made for.
struct Premises {
  const ModelSource& source;
  const Hardware& hardware;
  const PlanOptions& options;
  /// What a rank needs beside a forecast's peak.
  int64_t overhead_bytes;
  /// The answer to a search, if it was one.
  std::string finding;
  std::set<std::string> notes;
};

/// "7.5B".
std::string format_count(int64_t count);

/// Fills in each layout's `call`, and the plan's `text` and `json`.
void present(Plan& plan, const Premises& premises);

}  // namespace aliquot
