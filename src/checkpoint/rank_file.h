// One rank's file of a checkpoint: a safetensors file whose tensors are slices, `key[begin:end]`.
#pragma once

#include <functional>

#include "checkpoint/manifest.h"

namespace aliquot {

/// A slice has one checksum, so this is the most that is read in vain at either end of a range.
inline constexpr int64_t kSliceBytes = 4 * kMiB;

struct Slice {
  std::string key;
  /// Elements of the whole tensor.
  Range range;
};

struct OutgoingSlice : Slice {
  /// Gives the bytes, which it may put in `scratch`, a block of `kSliceBytes`.
  std::function<const void*(void* scratch)> bytes;
};

struct StoredSlice : Slice {
  int rank = 0;
  Range bytes;
  std::string checksum;
};

Path rank_file_path(const Path& checkpoint, int rank);

/// `manifest` needs only its id and tensors.
void write_rank_file(const Path& checkpoint, int rank, const Manifest& manifest,
                     std::vector<OutgoingSlice> slices);

/// What the manifest is to say of a file that was just written.
Manifest::RankFile measure_rank_file(const Path& checkpoint, int rank, const std::string& id);

/// Throws, naming the file, unless its size and header are what the manifest says.
std::vector<StoredSlice> list_slices(const File& file, int rank, const Manifest& manifest);

}  // namespace aliquot
