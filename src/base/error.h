// Builds errors and messages from their parts.
#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "aliquot/error.h"

namespace aliquot {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Kind = Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Kind(concat(parts...));
}

/// "a", "a or b", "a, b or c".
std::string join_words(const std::vector<std::string>& words, std::string_view conjunction);

/// "a, b and c", or past `most`, "a, b and 7 more".
std::string list_some(std::vector<std::string> words, size_t most = 8);

/// "rank 1", "rank 1 and rank 3". A long list is cut short.
std::string name_ranks(const std::vector<int>& ranks);

/// The candidate that the fewest edits turn `word` into. `candidates` must not be empty.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

/// Throws OptionError, naming the nearest choice, unless `value` is one of `choices`.
void check_choice(std::string_view option, const std::string& value,
                  const std::vector<std::string>& choices);

/// Prints "aliquot: `text`" as one line on standard error.
void notice(const std::string& text);

/// "1 rank", "3 ranks".
std::string counted(int64_t count, const std::string& thing);

}  // namespace aliquot
