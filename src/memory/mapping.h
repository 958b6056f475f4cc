// Anonymous memory straight from the kernel, outside malloc's heap.
#pragma once

#include <cstddef>

#include "base/sizes.h"

namespace aliquot {

inline constexpr int64_t kHugePage = 2 * kMiB;

/// Private, zeroed pages. A mapping that can hold a huge page starts on one and asks for them.
/// `flags` are added to mmap's. Null, with errno set, if the kernel refuses.
std::byte* map_pages(int64_t bytes, int flags = 0);
void unmap_pages(void* data, int64_t bytes);

}  // namespace aliquot
