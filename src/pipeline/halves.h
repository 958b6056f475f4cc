// A stage's backward pass, whole or in the two halves that zero-bubble schedules apart.
#pragma once

#include "internals/nodes.h"

namespace aliquot {

/// Where a backward pass starts, and with what.
struct Seeds {
  torch::autograd::edge_list edges;
  TensorList gradients;
};

void run_backward(const Seeds& seeds);

/// Makes the gradients that reach the nodes for which `is_input` holds, and leaves out the products
/// that only weights' gradients need. Gives what `run_backward` then makes those from.
Seeds run_input_half(Seeds seeds, const std::function<bool(const Node&)>& is_input);

}  // namespace aliquot
