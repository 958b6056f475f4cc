#pragma once

#include "report/timeline.h"

namespace aliquot {

/// One SVG picture: the schedule, and for each rank its memory, its timeline and, for a model of a
/// few layers, its buffers. Of many ranks it draws some, with the one whose peak is highest.
std::string draw(const Timeline& timeline);

}  // namespace aliquot
