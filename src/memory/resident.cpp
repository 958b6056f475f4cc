#include "memory/resident.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <fcntl.h>

#include <array>

#include "base/descriptor.h"
#include "base/sizes.h"
#include "memory/cgroup.h"

namespace aliquot {

int64_t resident_bytes(c10::Device device) {
  if (device.is_cpu()) {
    return read_numbers("/proc/self/status", {"RssAnon:", "RssFile:"}).value_or(0) * kKiB;
  }
  const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  return stats.allocated_bytes[0].current;
}

int64_t resident_part(const void* data, int64_t bytes) {
  const int64_t page = ::getpagesize();
  if (bytes < 16 * page) return bytes;
  const Descriptor pages(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data)) / page;
  std::array<int64_t, 1024> entries{};
  int64_t present = 0;
  for (const Range range : split({first, first + bytes / page}, entries.size())) {
    const int64_t length = range.size() * 8;
    if (::pread(pages.get(), entries.data(), length, range.begin * 8) != length) return bytes;
    // The top bit says that the page is there.
    present += std::count_if(entries.begin(), entries.begin() + range.size(),
                             [](int64_t entry) { return entry < 0; });
  }
  return present * page;
}

int64_t available_bytes() {
  return std::min(read_numbers("/proc/meminfo", {"MemAvailable:"}).value_or(INT32_MAX) * kKiB,
                  cgroup_headroom().value_or(INT64_MAX));
}

}  // namespace aliquot
