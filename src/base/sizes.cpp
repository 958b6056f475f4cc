#include "base/sizes.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <map>

#include "base/error.h"

namespace aliquot {

std::string format_bytes(int64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < kKiB) return concat(bytes, " B");
  double value = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; value >= kKiB && unit + 1 < kUnits.size(); ++unit) value /= kKiB;
  return concat(std::fixed, std::setprecision(1), value, " ", kUnits.at(unit));
}

int64_t parse_bytes(std::string_view option, const std::string& text) {
  static const std::map<std::string, double> kUnits{
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  std::string plain;
  for (const unsigned char letter : text) {
    if (std::isspace(letter) == 0) plain += static_cast<char>(std::tolower(letter));
  }
  double number = 0;
  const auto [rest, error] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  const auto unit = kUnits.find(rest);
  if (error != std::errc{} || unit == kUnits.end() ||
      !(number >= 0 && number * unit->second < 0x1p62)) {
    fail<OptionError>(option, "=\"", text, R"(" is not a size; write it like "16MiB" or "2GB")");
  }
  return std::llround(number * unit->second);
}

}  // namespace aliquot
