#pragma once

#include "io/safetensors.h"

namespace aliquot {

/// The tensors of a safetensors file, or of a Hugging Face folder, which may split them over many;
/// or those that someone else has found in files of another kind.
class WeightFiles {
 public:
  struct Piece {
    Path file;
    Range bytes;
  };

  struct Tensor {
    std::string name;
    std::string dtype;
    Shape shape;
    /// The tensor's bytes are those of the pieces, end to end.
    std::vector<Piece> pieces;
    /// The order in which its dimensions are stored, the last fastest. Empty for 0, 1, 2...
    Shape order = {};

    void read(Range bytes, void* out) const;
  };

  /// Reads the headers alone. `path` may also be the index of split files.
  explicit WeightFiles(const Path& path);
  explicit WeightFiles(const std::vector<Tensor>& tensors);

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

 private:
  void add_file(const Path& path);
  void add_index(const Path& path);

  std::map<std::string, Tensor> tensors_;
};

}  // namespace aliquot
