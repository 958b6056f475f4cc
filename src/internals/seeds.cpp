#include "internals/seeds.h"

#include <torch/csrc/autograd/engine.h>

namespace aliquot {

void run_backward(const Seeds& seeds, bool keep_graph) {
  if (seeds.edges.empty()) return;
  torch::autograd::Engine::get_default_engine().execute(seeds.edges, seeds.gradients, keep_graph,
                                                        false, true);
}

}  // namespace aliquot
