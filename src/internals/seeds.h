// Starts a backward pass from edges, where torch's public calls need tensors.
#pragma once

#include "internals/nodes.h"

namespace aliquot {

/// The edges at which a backward pass starts, and a gradient for each.
struct Seeds {
  torch::autograd::edge_list edges;
  TensorList gradients;
};

/// Accumulates into the leaves' gradients, as `torch.autograd.backward` does.
void run_backward(const Seeds& seeds, bool keep_graph = false);

}  // namespace aliquot
