#include "memory/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

namespace aliquot {

std::byte* map_pages(int64_t bytes, int flags) {
  bytes = round_up(bytes, ::getpagesize());
  const int64_t slack = bytes >= kHugePage ? kHugePage : 0;
  auto* base = static_cast<std::byte*>(::mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0));
  if (base == MAP_FAILED) return nullptr;
  if (slack == 0) return base;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(base));
  const int64_t lead = round_up(address, slack) - address;
  unmap_pages(base, lead);
  unmap_pages(base + lead + bytes, slack - lead);
  ::madvise(base + lead, bytes, MADV_HUGEPAGE);
  return base + lead;
}

void unmap_pages(void* data, int64_t bytes) {
  // At the kernel's limit on the number of mappings, one cannot be split.
  if (bytes > 0 && ::munmap(data, bytes) != 0) ::madvise(data, bytes, MADV_DONTNEED);
}

}  // namespace aliquot
