#include "base/error.h"

#include <algorithm>
#include <cctype>
#include <iostream>
#include <numeric>

#include "base/transformed.h"

namespace aliquot {
namespace {

bool same_letter(char a, char b) {
  return std::tolower(static_cast<unsigned char>(a)) == std::tolower(static_cast<unsigned char>(b));
}

// Insertions and deletions only, so that "bfloat16" is nearer to "bf16" than to "fp16".
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= to.size(); ++j) {
      const size_t above = row[j];
      row[j] = same_letter(letter, to[j - 1]) ? diagonal : std::min(above, row[j - 1]) + 1;
      diagonal = above;
    }
  }
  return row.back();
}

}  // namespace

std::string join_words(const std::vector<std::string>& words, std::string_view conjunction) {
  std::string text;
  for (size_t i = 0; i < words.size(); ++i) {
    if (i > 0) text += i + 1 == words.size() ? concat(" ", conjunction, " ") : ", ";
    text += words[i];
  }
  return text;
}

std::string list_some(std::vector<std::string> words, size_t most) {
  if (words.size() > most) {
    words[most] = concat(words.size() - most, " more");
    words.resize(most + 1);
  }
  return join_words(words, "and");
}

std::string name_ranks(const std::vector<int>& ranks) {
  return list_some(transformed(ranks, [](int rank) { return concat("rank ", rank); }));
}

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  constexpr size_t kLongestCompared = 256;
  word = word.substr(0, kLongestCompared);
  const auto unlikeness = [&](const std::string& candidate) {
    const bool same_start =
        !word.empty() && !candidate.empty() && same_letter(word[0], candidate[0]);
    return (static_cast<double>(edit_distance(word, candidate)) + (same_start ? 0 : 0.5)) /
           static_cast<double>(word.size() + candidate.size() + 1);
  };
  return *std::ranges::min_element(candidates, {}, unlikeness);
}

void check_choice(std::string_view option, const std::string& value,
                  const std::vector<std::string>& choices) {
  if (std::ranges::count(choices, value) > 0) return;
  const auto quoted = transformed(choices, [](auto& choice) { return concat('"', choice, '"'); });
  const auto longer =
      std::ranges::find_if(choices, [&](auto& each) { return each.starts_with(value); });
  fail<OptionError>(option, "=\"", value, "\" is not one of ", join_words(quoted, "or"),
                    "; the nearest is \"",
                    longer != choices.end() ? *longer : nearest(value, choices), '"');
}

void notice(const std::string& text) {
  std::cerr << concat("aliquot: ", text, "\n") << std::flush;
}

std::string counted(int64_t count, const std::string& thing) {
  return concat(count, " ", thing, count == 1 ? "" : (thing.ends_with("ch") ? "es" : "s"));
}

}  // namespace aliquot
