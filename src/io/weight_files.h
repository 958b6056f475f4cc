#pragma once

#include "io/safetensors.h"

namespace aliquot {

/// The tensors of a safetensors file, or of a Hugging Face folder, which may split them over many.
class WeightFiles {
 public:
  struct Tensor : SafetensorsHeader::Tensor {
    Path file;
  };

  /// Reads the headers alone. `path` may also be the index of split files.
  explicit WeightFiles(const Path& path);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

 private:
  void add_file(const Path& path);
  void add_index(const Path& path);

  std::map<std::string, Tensor> tensors_;
};

}  // namespace aliquot
