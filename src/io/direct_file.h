#pragma once

#include <atomic>

#include "io/file.h"

namespace aliquot {

/// Direct I/O moves whole blocks, to and from addresses that are multiples of this too.
inline constexpr int64_t kBlockBytes = 4 * kKiB;

/// A file without a name, so that it is gone however the process ends, and whose bytes stay out of
/// the page cache. `transfer` is thread-safe. It and `grow` give errno, or 0.
class DirectFile {
 public:
  /// Makes the folder if it is missing. Where the file system refuses direct I/O, or if not
  /// `direct`, pages are dropped from the cache after each call instead.
  explicit DirectFile(const Path& folder, bool direct = true);

  int64_t size() const { return size_; }
  /// Takes the space at once, so that a later write cannot find the disk full.
  [[nodiscard]] int grow(int64_t size);
  /// What the file system could still give.
  int64_t free_bytes() const;
  bool in_memory() const;

  [[nodiscard]] int transfer(bool writing, Range blocks, std::byte* memory);

 private:
  void use_cache();

  Descriptor descriptor_;
  std::atomic<bool> direct_ = true;
  int64_t size_ = 0;
};

}  // namespace aliquot
