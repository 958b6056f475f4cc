#pragma once

#include <fstream>
#include <random>

#include "io/file.h"

/// A folder that goes when the test ends.
struct TempFolder {
  TempFolder() { aliquot::make_folder(path); }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() { std::filesystem::remove_all(path); }

  aliquot::Path path = std::filesystem::temp_directory_path() / aliquot::random_name();
};

/// Without waiting for the disk.
inline void overwrite(const aliquot::Path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::string contents_of(const aliquot::Path& path) {
  return aliquot::read_file(path, INT64_MAX);
}

/// A few random changes, many of them of the kind that leaves JSON valid.
inline std::string mutate(std::string text, std::mt19937& random) {
  static const std::vector<std::string> kTokens{
      "0",    "-1", "1e300", "1e999", "0.5",     "9223372036854775807", "18446744073709551615",
      "null", "[]", "{}",    "\"\"",  "\"F64\"", "4294967296",          "[4294967296,4294967296]",
      "true", "7",  "[1,0]", "\xff"};
  for (auto changes = 1 + random() % 3; changes > 0 && !text.empty(); --changes) {
    const size_t at = random() % text.size();
    const size_t number = text.find_first_of("0123456789", at);
    const auto kind = random() % 8;
    if (kind == 0) {
      text[at] = static_cast<char>(text[at] ^ 1 << random() % 8);
    } else if (kind == 1) {
      text.erase(at, random() % 40);
    } else if (kind == 2) {
      text.insert(at, text.substr(random() % text.size(), random() % 40));
    } else if (number != std::string::npos) {
      text.replace(number, text.find_first_not_of("0123456789", number) - number,
                   kTokens[random() % kTokens.size()]);
    }
  }
  return text;
}
