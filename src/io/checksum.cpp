#include "io/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>

#include "base/error.h"

namespace aliquot {

uint64_t checksum(const void* data, int64_t bytes) {
  return XXH3_64bits(data, static_cast<size_t>(bytes));
}

std::string to_hex(uint64_t value) {
  return concat(std::hex, std::setfill('0'), std::setw(kHexDigits), value);
}

}  // namespace aliquot
