#pragma once

#include <set>

#include "checkpoint/reader.h"
#include "io/weight_files.h"

namespace aliquot {

struct MergeOptions {
  /// One file if its name ends in ".safetensors", and otherwise a Hugging Face folder.
  Path out;
  /// For floating-point parameters: "fp32", "bf16" or "fp16". Unset, they keep master precision.
  std::optional<std::string> dtype;
  bool trainable_only = false;
  OnProgress progress;
};

/// Streams out the model of the newest checkpoint in `folder`. Says in a line or two what it wrote.
std::string merge(const Path& folder, const MergeOptions& options);

/// As `merge`, for another engine's checkpoint. Tensors that neither set names are buffers.
std::string merge_external(const Path& checkpoint, const WeightFiles& files,
                           const std::set<std::string>& trainable,
                           const std::set<std::string>& frozen, const MergeOptions& options);

}  // namespace aliquot
