#include "memory/resident.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <fcntl.h>

#include <array>
#include <fstream>
#include <optional>

#include "base/descriptor.h"
#include "base/sizes.h"

namespace aliquot {
namespace {

/// The sum of the numbers on the lines that start with one of `labels`.
std::optional<int64_t> read_numbers(const std::string& path,
                                    std::initializer_list<std::string_view> labels) {
  std::optional<int64_t> total;
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line);) {
    for (const std::string_view label : labels) {
      if (!line.starts_with(label) || line.find_first_of("0123456789") == std::string::npos)
        continue;
      total = total.value_or(0) + std::strtoll(line.c_str() + label.size(), nullptr, 10);
    }
  }
  return total;
}

}  // namespace

int64_t page_bytes() {
  static const int64_t kBytes = ::sysconf(_SC_PAGESIZE);
  return kBytes;
}

int64_t resident_bytes(c10::Device device) {
  if (device.is_cpu()) {
    return read_numbers("/proc/self/status", {"RssAnon:", "RssFile:"}).value_or(0) * kKiB;
  }
  return c10::getDeviceAllocator(device.type())
      ->getDeviceStats(device.index())
      .allocated_bytes[0]
      .current;
}

int64_t resident_part(const void* data, int64_t bytes) {
  if (bytes < 16 * page_bytes()) return bytes;
  const Descriptor pages(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data)) / page_bytes();
  std::array<int64_t, 1024> entries{};
  int64_t present = 0;
  for (const Range range : split({first, first + bytes / page_bytes()}, entries.size())) {
    const int64_t length = range.size() * 8;
    if (::pread(pages.get(), entries.data(), length, range.begin * 8) != length) return bytes;
    // The top bit says that the page is there.
    present += std::count_if(entries.begin(), entries.begin() + range.size(),
                             [](int64_t entry) { return entry < 0; });
  }
  return present * page_bytes();
}

int64_t available_bytes() {
  int64_t bytes = read_numbers("/proc/meminfo", {"MemAvailable:"}).value_or(INT32_MAX) * kKiB;
  std::string group;
  for (std::ifstream lines("/proc/self/cgroup"); std::getline(lines, group);) {
    if (group.starts_with("0::")) break;
  }
  for (std::string path = group.substr(std::min<size_t>(3, group.size()));;
       path.erase(path.rfind('/'))) {
    const std::string prefix = "/sys/fs/cgroup" + path + "/memory.";
    if (const auto most = read_numbers(prefix + "max", {""})) {
      bytes =
          std::min(bytes, *most - read_numbers(prefix + "stat", {"anon ", "shmem "}).value_or(0));
    }
    if (path.find('/') == std::string::npos) return bytes;
  }
}

}  // namespace aliquot
