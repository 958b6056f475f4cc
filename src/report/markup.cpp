#include "report/markup.h"

#include <iomanip>

#include "base/error.h"
#include "io/json.h"

namespace aliquot {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

std::string cleaned(std::string_view text, bool with_line_breaks) {
  const std::string valid =
      Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::string result;
  for (size_t i = 0; i < valid.size(); ++i) {
    const auto byte = static_cast<unsigned char>(valid[i]);
    const std::string_view rest = std::string_view(valid).substr(i);
    // XML has no place for U+FFFE and U+FFFF.
    const bool barred = rest.starts_with("\xEF\xBF\xBE") || rest.starts_with("\xEF\xBF\xBF");
    i += barred ? 2 : 0;
    if (barred || byte == 0x7F || (byte < ' ' && !(byte == '\n' && with_line_breaks))) {
      result += kReplacement;
    } else {
      result += valid[i];
    }
  }
  return result;
}

}  // namespace

std::string printable(std::string_view text) {
  return cleaned(text, false);
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char letter : cleaned(text, true)) {
    if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
      result += letter;
    } else {
      result += concat("&#", static_cast<int>(letter), ';');
    }
  }
  return result;
}

Canvas::Canvas() {
  body_.imbue(std::locale::classic());
  body_ << std::fixed << std::setprecision(1);
}

void Canvas::box(Box box, std::string_view style, std::string_view tip) {
  body_ << R"(<rect class=")" << style << R"(" x=")" << box.x << R"(" y=")" << box.y
        << R"(" width=")" << box.width << R"(" height=")" << box.height << '"';
  body_ << (tip.empty() ? "/>" : "><title>" + escaped(tip) + "</title></rect>") << '\n';
}

void Canvas::text(double x, double y, std::string_view text, std::string_view style) {
  body_ << R"(<text class=")" << style << R"(" x=")" << x << R"(" y=")" << y << R"(">)"
        << escaped(text) << "</text>\n";
}

void Canvas::line(double x1, double y1, double x2, double y2, std::string_view style) {
  body_ << R"(<path class=")" << style << R"(" d="M)" << x1 << ' ' << y1 << 'L' << x2 << ' ' << y2
        << "\"/>\n";
}

void Canvas::polygon(const std::vector<std::pair<double, double>>& corners, std::string_view style,
                     std::string_view tip) {
  body_ << R"(<polygon class=")" << style << R"(" points=")";
  for (const auto& [x, y] : corners) body_ << x << ',' << y << ' ';
  body_ << R"("><title>)" << escaped(tip) << "</title></polygon>\n";
}

std::string Canvas::finish(double width, double height, std::string_view style_sheet) const {
  return concat(R"(<svg xmlns="http://www.w3.org/2000/svg" width=")", width, R"(" height=")",
                height, R"(" viewBox="0 0 )", width, ' ', height, "\">\n<style>", style_sheet,
                "</style>\n", R"(<rect width="100%" height="100%" fill="white"/>)", '\n',
                body_.str(), "</svg>\n");
}

}  // namespace aliquot
