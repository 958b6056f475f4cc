#include "internals/backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/forward_grad.h>

namespace aliquot {

bool in_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

bool in_dual_level() {
  return torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

void BackwardEnd::arm(std::function<void()> callback) {
  if (armed()) return;
  // The pass owns the token, so that it expires even if the pass throws.
  auto holder = std::make_shared<std::shared_ptr<void>>(std::make_shared<bool>());
  token_ = *holder;
  torch::autograd::Engine::get_default_engine().queue_callback(
      [holder, callback = std::move(callback)] {
        holder->reset();
        callback();
      });
}

}  // namespace aliquot
