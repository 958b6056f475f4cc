#pragma once

#include "checkpoint/reader.h"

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

}  // namespace aliquot
