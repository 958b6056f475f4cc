// Writes a safetensors file, with a few MiB of it in memory at a time.
#pragma once

#include "checkpoint/tensors.h"

namespace aliquot {

/// One tensor of the file, under one or more names.
struct Output {
  Source source;
  std::vector<std::string> names;
  at::ScalarType type;
};

/// Any file at `path` is replaced once this one is whole. Gives its size.
int64_t write_tensor_file(std::vector<Output> outputs, std::map<std::string, std::string> metadata,
                          const Path& path, const OnProgress& progress = nullptr);

}  // namespace aliquot
