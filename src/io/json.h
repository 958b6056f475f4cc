#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace aliquot {

using Json = nlohmann::json;

/// Parses text from a file. Before building anything, it refuses what is nested so deep or has so
/// many values that it would take the stack or the memory. `what` names it in errors.
Json parse_json(std::string_view text, const std::string& what);

}  // namespace aliquot
