// Writes HTML and SVG in which users' text stays text.
#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace aliquot {

/// Valid UTF-8 on one line: what is neither becomes U+FFFD.
std::string printable(std::string_view text);
/// `printable`, but with markup's characters as entities, and with line breaks kept.
std::string escaped(std::string_view text);

/// An SVG picture whose coordinates are in pixels. Styles are names of classes, and never users'
/// text.
class Canvas {
 public:
  Canvas();

  struct Box {
    double x = 0;
    double y = 0;
    double width = 0;
    double height = 0;
  };

  /// `tip` shows when the pointer is over it.
  void box(Box box, std::string_view style, std::string_view tip = {});
  void text(double x, double y, std::string_view text, std::string_view style = {});
  void line(double x1, double y1, double x2, double y2, std::string_view style);

  void polygon(const std::vector<std::pair<double, double>>& corners, std::string_view style,
               std::string_view tip);

  /// A whole SVG element.
  std::string finish(double width, double height, std::string_view style_sheet) const;

 private:
  std::ostringstream body_;
};

}  // namespace aliquot
