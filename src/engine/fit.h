// The `memory` option.
#pragma once

#include "engine/example.h"
#include "step/step_bytes.h"

namespace aliquot {

/// The plan for the budget that the ranks have agreed on.
struct Fit {
  std::string explanation;
  /// Bytes on the device by kind, "other" included.
  BytesByKind predicted;
  /// What neither the ledger nor the meter counts, less the gradients that both do.
  int64_t uncounted = 0;
};

/// Collective. Runs the example if there is one, moves the state, and gives the activation manager
/// its limits and its plan. Throws OptionError on all ranks if the budget cannot be met.
///
/// Tiling reorders sums, so the example first runs whole, and gives up as soon as it would pass the
/// budget. Only if no plan fits is it run with tiles, and then with smaller and smaller ones.
Fit fit_budget(Executor& executor, const ModelSpec& model, const Blueprint& blueprint,
               const ExampleSpec& example, StepBytes step_bytes);

}  // namespace aliquot
