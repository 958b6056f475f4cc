#include "report/markup.h"

#include "base/error.h"
#include "io/json.h"

namespace aliquot {

std::string printable(std::string_view text, bool with_line_breaks) {
  constexpr std::string_view kReplacement = "\xEF\xBF\xBD";
  const std::string valid =
      Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::string result;
  for (size_t i = 0; i < valid.size(); ++i) {
    const auto byte = static_cast<unsigned char>(valid[i]);
    const std::string_view rest = std::string_view(valid).substr(i);
    // XML has no place for U+FFFE and U+FFFF.
    const bool barred = rest.starts_with("\xEF\xBF\xBE") || rest.starts_with("\xEF\xBF\xBF");
    i += barred ? 2 : 0;
    const bool control = byte == 0x7F || (byte < ' ' && !(byte == '\n' && with_line_breaks));
    result += barred || control ? kReplacement : rest.substr(0, 1);
  }
  return result;
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : printable(text, true)) {
    const bool plain = std::string_view("&<>\"'").find(letter) == std::string_view::npos;
    result += plain ? std::string(1, letter) : concat("&#", static_cast<int>(letter), ';');
  }
  return result;
}

}  // namespace aliquot
