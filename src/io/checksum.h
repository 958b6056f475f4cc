#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace aliquot {

inline constexpr size_t kHexDigits = 16;

/// XXH3, 64 bits, no seed.
uint64_t checksum(const void* data, int64_t bytes);

inline uint64_t checksum(std::string_view text) {
  return checksum(text.data(), std::ssize(text));
}

/// `kHexDigits` lower-case digits.
std::string to_hex(uint64_t value);

}  // namespace aliquot
