#include "internals/matmul_nodes.h"

#include <torch/csrc/autograd/generated/Functions.h>

namespace aliquot {

MatmulNode as_matmul(Node* node) {
  namespace generated = torch::autograd::generated;
  if (auto* mm = dynamic_cast<generated::MmBackward0*>(node)) {
    return {&mm->self_, &node->next_edges()[1]};
  }
  auto* addmm = dynamic_cast<generated::AddmmBackward0*>(node);
  if (addmm == nullptr || !addmm->alpha.equal(1)) return {};
  return {&addmm->mat1_, &node->next_edges()[2]};
}

}  // namespace aliquot
