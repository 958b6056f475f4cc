#pragma once

#include "params/gradients.h"
#include "pipeline/halves.h"

namespace aliquot {

/// Makes the backward pass from `seeds` add linear layers' weight gradients to their sums inside
/// the product, which spares each a tensor and a pass over memory. It does so only where that
/// changes no bit and no hook would miss the gradient. The graph is then good for that pass alone.
void add_products_in_place(const Seeds& seeds, Gradients& gradients);

}  // namespace aliquot
