#pragma once

#include <set>

#include "checkpoint/reader.h"
#include "io/weight_files.h"

namespace aliquot {

struct MergeOptions {
  /// For floating-point parameters: "fp32", "bf16" or "fp16". Unset, they keep master precision.
  std::optional<std::string> dtype;
  bool trainable_only = false;
};

/// Streams the model of the newest checkpoint in `folder` to `out`: one file if its name ends in
/// ".safetensors", and otherwise a Hugging Face folder. Says in a line or two what it wrote.
std::string merge(const Path& folder, const Path& out, const MergeOptions& options,
                  const OnProgress& progress);

/// The model in another engine's checkpoint.
struct ForeignModel {
  Path checkpoint;
  WeightFiles files;
  /// The parameters, by name. Tensors in neither set are buffers.
  std::set<std::string> trainable;
  std::set<std::string> frozen;
};

std::string merge(const ForeignModel& model, const Path& out, const MergeOptions& options,
                  const OnProgress& progress);

}  // namespace aliquot
