#include "base/patterns.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"

namespace aliquot {
namespace {

std::string likeliest_meaning(const std::string& pattern, const std::vector<std::string>& names) {
  std::vector<std::string> candidates{""};
  for (const std::string& name : names) {
    // A wrapper's prefix is easily left out.
    const size_t at = (name + '.').find('.' + pattern + '.');
    if (at != std::string::npos) return name.substr(0, at + 1 + pattern.size());
    candidates.push_back(name);
    candidates.push_back(name.substr(0, name.rfind('.')));
  }
  return nearest(pattern, candidates);
}

}  // namespace

bool lies_under(const std::string& name, const std::string& pattern) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

void require_matches(std::string_view option, const std::vector<std::string>& patterns,
                     const std::vector<std::string>& names) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(names, [&](auto& name) { return lies_under(name, pattern); })) continue;
    fail<OptionError>(option, " names \"", pattern,
                      "\", which has no parameters; the nearest is \"",
                      likeliest_meaning(pattern, names), '"');
  }
}

}  // namespace aliquot
