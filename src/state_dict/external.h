// Loads a checkpoint of another library's into the shards. The caller has found where its tensors
// lie, and has verified their bytes.
#pragma once

#include "io/weight_files.h"
#include "model/state.h"
#include "step/policy.h"

namespace aliquot {

struct ExternalCheckpoint {
  /// A parameter that the saved optimizer had.
  struct Trained {
    at::Tensor parameter;
    int64_t step = 0;
    /// In the order of `moment_names`, and in the parameter's shape. None if the step is unfused.
    std::vector<FileTensor> moments;
  };

  std::string path;
  /// The model's tensors. Those that `weights` has under none of their names are left alone.
  NamedTensors entries = {};
  WeightFiles weights = WeightFiles(std::vector<FileTensor>());

  /// Empty to load the model alone.
  std::optional<OptimizerSpec> optimizer = {};
  std::vector<Trained> trained = {};
  /// Taken or skipped.
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  /// Empty unless it was dynamic.
  std::optional<double> loss_scale = {};
  int64_t clean_steps = 0;

  /// Why this rank could not read it, so that all ranks raise that.
  std::string problem = {};
};

/// Throws, listing all that differs between `entries` and `weights`. The files may lack the names
/// in `optional`, and may have those in `open` in any shape. Reads nothing, and is not collective.
void require_fit(const ShardedModel& model, const ExternalCheckpoint& checkpoint,
                 const std::set<std::string>& optional, const std::set<std::string>& open);

/// Collective over the job, on the training thread. Each rank reads only what it updates. If any
/// has a `problem`, all throw and nothing changes. The optimizer's gradients are cleared.
void load_external(ShardedModel& model, ShardedOptimizer& optimizer, StepPolicy& policy,
                   const ExternalCheckpoint& checkpoint);

}  // namespace aliquot
