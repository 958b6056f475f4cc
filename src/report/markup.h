// Writes HTML and SVG in which users' text stays text.
#pragma once

#include <string>
#include <string_view>

namespace aliquot {

/// Valid UTF-8, by default on one line: what is neither becomes U+FFFD.
std::string printable(std::string_view text, bool with_line_breaks = false);
/// `printable`, but with markup's characters as entities, and with line breaks kept.
std::string escaped(std::string_view text);

}  // namespace aliquot
