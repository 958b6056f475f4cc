// The safetensors format: an 8-byte length, a JSON header that long, then the tensors end to end.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/file.h"

namespace aliquot {

using Shape = std::vector<int64_t>;

/// The product of the sizes. Nothing if a size is negative, or the tensor could not exist.
std::optional<int64_t> count_elements(const Shape& shape);
/// The width of a dtype such as "BF16"; 0 if the format has no such dtype.
int bits_of_dtype(std::string_view dtype);

struct SafetensorsHeader {
  struct Tensor {
    std::string name;
    std::string dtype;
    Shape shape;
    /// Counted from the start of the file.
    Range bytes = {};
  };

  /// In the order of their bytes.
  std::vector<Tensor> tensors;
  std::map<std::string, std::string> metadata;

  /// Sets every tensor's `bytes`, and gives all that comes before the first. Its length depends on
  /// the lengths of the metadata's values alone.
  std::string lay_out();
};

/// All that comes before the first tensor, and is yet to be parsed.
std::string read_header_bytes(const File& file);

/// Throws, naming `path`, unless the tensors fill a file of `file_bytes` exactly.
SafetensorsHeader parse_header(std::string_view bytes, int64_t file_bytes, const Path& path);

}  // namespace aliquot
