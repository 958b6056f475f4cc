// Writes HTML and SVG in which users' text stays text.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace aliquot {

/// Valid UTF-8 on one line: what is neither becomes U+FFFD.
std::string printable(std::string_view text);
/// The same with markup's characters as entities, and with its line breaks.
std::string escaped(std::string_view text);

/// Its coordinates are in pixels. Styles are names of classes, and never users' text.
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

  /// A polygon is begun, given its corners, and ended.
  void begin_shape(std::string_view style);
  void corner(double x, double y);
  void end_shape(std::string_view tip);

  /// A whole SVG element.
  std::string finish(double width, double height, std::string_view style_sheet) const;

 private:
  std::ostringstream body_;
};

}  // namespace aliquot
