// Ranges of elements, dtypes, and byte counts as people write them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace aliquot {

inline constexpr int64_t kKiB = int64_t{1} << 10;
inline constexpr int64_t kMiB = int64_t{1} << 20;

/// The half-open range [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }
  bool operator==(const Range&) const = default;
};

inline Range intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

/// Cuts `range` into parts of `most` elements, and a last that may have fewer.
inline std::vector<Range> split(Range range, int64_t most) {
  std::vector<Range> parts;
  for (int64_t begin = range.begin; begin < range.end; begin += most) {
    parts.push_back({begin, std::min(begin + most, range.end)});
  }
  return parts;
}

inline int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// The dtypes that the kernels know. Anything else is summed and updated by ATen.
enum class Format : uint8_t { kF32, kBf16, kF16, kOther };

inline bool is_half(Format format) {
  return format == Format::kBf16 || format == Format::kF16;
}

/// "1.5 GiB".
std::string format_bytes(int64_t bytes);

/// Reads "6GiB", "6Gi", "6g", "512 MB" or "4096". Throws OptionError naming `option`.
int64_t parse_bytes(std::string_view option, const std::string& text);

}  // namespace aliquot
