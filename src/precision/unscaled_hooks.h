#pragma once

#include "internals/nodes.h"

namespace aliquot {

/// While it lives, the program's hooks on `nodes`, and `retain_grad()`, see and give gradients with
/// the loss scale taken out. fp16 ones are passed in fp32, as they would underflow.
class UnscaledHooks {
 public:
  UnscaledHooks(const std::unordered_set<Node*>& nodes, double scale);
  UnscaledHooks(const UnscaledHooks&) = delete;
  UnscaledHooks& operator=(const UnscaledHooks&) = delete;
  ~UnscaledHooks();

 private:
  std::vector<NodePtr> hooked_;
};

/// `gradient` divided by `scale`, in a dtype in which that does not underflow.
at::Tensor unscale(const at::Tensor& gradient, double scale);

}  // namespace aliquot
