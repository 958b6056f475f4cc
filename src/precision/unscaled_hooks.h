#pragma once

#include "internals/nodes.h"

namespace aliquot {

/// While the result lives, the program's hooks on `nodes`, and `retain_grad()`, see and give
/// gradients with the loss scale taken out. fp16 ones are passed in fp32, as they would underflow.
std::vector<std::shared_ptr<void>> unscale_hooks(const std::unordered_set<Node*>& nodes,
                                                 double scale);

/// `gradient` divided by `scale`, in a dtype in which that does not underflow.
at::Tensor unscale(const at::Tensor& gradient, double scale);

}  // namespace aliquot
