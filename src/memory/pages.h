#pragma once

#include <sys/mman.h>

#include <vector>

#include "io/checksum.h"
#include "memory/resident.h"

namespace aliquot {

/// A checksum of those pages of a block that are in memory, so that one which was never written
/// costs neither time nor memory.
inline uint64_t checksum_of_touched(const void* data, size_t bytes) {
  const auto page = static_cast<size_t>(page_bytes());
  const auto* begin = static_cast<const char*>(data);
  const size_t lead = reinterpret_cast<uintptr_t>(begin) % page;
  std::vector<unsigned char> present((lead + bytes + page - 1) / page);
  if (bytes < 16 * page ||
      ::mincore(const_cast<char*>(begin - lead), lead + bytes, present.data()) != 0) {
    return checksum(data, static_cast<int64_t>(bytes));
  }
  uint64_t total = bytes;
  for (size_t i = 0; i < present.size(); ++i) {
    const size_t from = i == 0 ? 0 : i * page - lead;
    const size_t to = std::min(bytes, (i + 1) * page - lead);
    // Neighbours bring in the pages at the ends, so those always count.
    if ((present[i] & 1) == 0 && i != 0 && to != bytes) continue;
    total = total * 31 + i + checksum(begin + from, static_cast<int64_t>(to - from));
  }
  return total;
}

}  // namespace aliquot
