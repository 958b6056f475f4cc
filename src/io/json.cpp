#include "io/json.h"

#include "base/error.h"

namespace aliquot {
namespace {

constexpr int kDeepest = 64;
constexpr int kMostValues = 4'000'000;

void check_limits(std::string_view text, const std::string& what) {
  int depth = 0;
  int values = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    // The library would take it for the end.
    if (letter == '\0') fail(what, " is not valid JSON at byte ", i + 1);
    if (quoted) {
      i += letter == '\\' ? 1 : 0;
      quoted = letter != '"';
      continue;
    }
    quoted = letter == '"';
    const bool opens = letter == '[' || letter == '{';
    depth += opens ? 1 : (letter == ']' || letter == '}' ? -1 : 0);
    values += opens || letter == ',' ? 1 : 0;
    if (depth > kDeepest) fail(what, " is nested more than ", kDeepest, " deep");
    if (values > kMostValues) fail(what, " has more than ", kMostValues, " values");
    if (depth < 0) return;
  }
}

}  // namespace

Json parse_json(std::string_view text, const std::string& what) {
  check_limits(text, what);
  // The library's own messages quote the input, which need not be text.
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    fail(what, " is not valid JSON at byte ", error.byte);
  } catch (const Json::exception&) {
    fail(what, " has a number that is out of range");
  }
}

}  // namespace aliquot
