// Runs `example=` for a budget.
#pragma once

#include "activations/profiler.h"
#include "engine/blueprint.h"
#include "pipeline/executor.h"

namespace aliquot {

/// What a budget must know of the program, and of `ModelSpec::example` if there is one.
struct ExampleSpec {
  /// See LossProgram::leave.
  std::function<void()> leave;
  /// The most bytes that the model has returned whole since the last call.
  std::function<int64_t()> output_bytes;
  /// What the process held before the model was built; see `held_before`.
  int64_t held_before = 0;
  /// The example's tensors, as far as they are known, and the buffers that are not saved.
  std::vector<at::Tensor> data = {};
};

/// Estimates what the process held before the model was built: what it holds now, less `tensors`,
/// which are the model's and the example's.
int64_t held_before(const std::vector<at::Tensor>& tensors);

/// How to run it; see ProfileSubject.
struct Attempt {
  tiles::Trigger trigger = tiles::Trigger::kMeasure;
  MemoryLimits limits = {};
  bool gives_up = false;
};

/// What the engine holds of the process's own memory, which on a CPU leaves out shared memory.
int64_t private_bytes(Shards& shards);

/// Collective. Empty if this rank has given up. An error in the example comes out as it is on its
/// own rank.
std::optional<PassProfile> measure_example(Executor& executor, const ModelSpec& model,
                                           const ExampleSpec& example, const Attempt& attempt);

}  // namespace aliquot
