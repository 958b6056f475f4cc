#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "comm/local_links.h"
#include "memory/mapping.h"

namespace aliquot {

/// Memory that all ranks of one host map. Its file never has a name and only its user may open it,
/// so it is private, and gone with the last rank however that ends.
class SharedMemory {
 public:
  struct Attempt {
    std::shared_ptr<SharedMemory> memory;
    /// Why no memory could be shared, or empty. Equal on every rank.
    std::string obstacle;
  };

  /// Collective. Reserves all pages now, so that a full file system cannot fault a later write.
  static Attempt create(int rank, int size, int64_t bytes, const AllGather& all_gather,
                        Seconds timeout, const std::string& folder = "/dev/shm");

  SharedMemory(std::byte* data, int64_t bytes) : data_(data), bytes_(bytes) {}
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() { unmap_pages(data_, bytes_); }

  std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  int64_t bytes_;
};

}  // namespace aliquot
