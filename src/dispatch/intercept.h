// Gather on use. A dispatcher fallback, above autograd and autocast, sees every operator that a
// thread calls, and so every use of a weight: inside forward or not, through any view, from Python
// or C++. It is switched on per thread, and autograd's threads inherit that.
#pragma once

#include "internals/keys.h"

namespace aliquot {

/// From now on.
void intercept_this_thread();

}  // namespace aliquot
