// How options name modules and tensors.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace aliquot {

/// Whether `pattern`, in which `*` is a wildcard, matches `name` or a module above it.
bool lies_under(const std::string& name, const std::string& pattern);

/// Throws OptionError, with the nearest name, for a pattern that none of `names` lies under.
void require_matches(std::string_view option, const std::vector<std::string>& patterns,
                     const std::vector<std::string>& names);

}  // namespace aliquot
