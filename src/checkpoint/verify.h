#pragma once

#include "checkpoint/reader.h"

namespace aliquot {

/// Checks every byte of the newest checkpoint in `folder`, and says in a few lines what it holds.
std::string verify(const Path& folder, const OnProgress& progress);

}  // namespace aliquot
