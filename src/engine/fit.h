// The `memory` option.
#pragma once

#include "engine/blueprint.h"
#include "pipeline/executor.h"

namespace aliquot {

/// What a budget must know of `ModelSpec::example`.
struct ExampleSpec {
  /// See LossProgram::leave.
  std::function<void()> leave;
  /// Once the example has run: the bytes of what the model returned.
  std::function<int64_t()> output_bytes;
  /// What the process held before the model was built; see `held_before`.
  int64_t held_before = 0;
  /// The example's tensors, as far as they are known, and the buffers that are not saved.
  std::vector<at::Tensor> data = {};
};

/// Estimates what the process held before the model was built: what it holds now, less `tensors`,
/// which are the model's and the example's.
int64_t held_before(const std::vector<at::Tensor>& tensors);

/// The plan for the budget that the ranks have agreed on.
struct Fit {
  std::string explanation;
  /// Bytes on the device by kind, "other" included.
  BytesByKind predicted;
  /// What neither the ledger nor the meter counts, less the gradients that both do.
  int64_t uncounted = 0;
};

/// Where model state is while the example runs: where training would take the least memory, so that
/// profiling takes no more than training will.
Locations locations_to_measure_in(const Blueprint& blueprint, const Layout& layout);

/// Collective. Runs the example, moves the state, and gives the activation manager its plan. Throws
/// OptionError on all ranks if the budget cannot be met.
Fit fit_budget(Executor& executor, const ModelSpec& model, const Blueprint& blueprint,
               const ExampleSpec& example, int64_t step_bytes);

}  // namespace aliquot
