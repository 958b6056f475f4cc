#pragma once

#include "internals/nodes.h"

namespace aliquot {

/// Fields of the backward node of `input @ weight`. They live as long as the node does.
struct MatmulNode {
  torch::autograd::SavedVariable* input = nullptr;
  Edge* to_weight = nullptr;
};

/// Both fields are null unless `node` is the backward of `mm`, or of `addmm` with alpha=1.
MatmulNode as_matmul(Node* node);

}  // namespace aliquot
