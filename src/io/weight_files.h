#pragma once

#include "io/safetensors.h"

namespace aliquot {

/// Where a tensor lies in files of any kind.
struct FileTensor {
  std::string name;
  std::string dtype;
  Shape shape;
  /// The tensor's bytes are these ranges of these files, end to end.
  std::vector<std::pair<Path, Range>> pieces;
  /// The order in which its dimensions are stored, the last fastest. Empty for 0, 1, 2...
  Shape order = {};

  void read(Range bytes, void* out) const;
};

struct WeightFiles {
  /// Reads the headers alone. `path` is a safetensors file, a Hugging Face folder, which may split
  /// the tensors over many files, or the index of those.
  explicit WeightFiles(const Path& path);
  explicit WeightFiles(const std::vector<FileTensor>& found) {
    for (const FileTensor& tensor : found) tensors.emplace(tensor.name, tensor);
  }

  std::map<std::string, FileTensor> tensors;
};

}  // namespace aliquot
