#include "internals/backward.h"

#include <torch/csrc/autograd/engine.h>

namespace aliquot {

bool in_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

bool BackwardEnd::arm(std::function<void()> callback) {
  if (armed()) return false;
  // The pass owns the token, so that it expires even if the pass throws.
  auto holder = std::make_shared<std::shared_ptr<void>>(std::make_shared<bool>());
  token_ = *holder;
  torch::autograd::Engine::get_default_engine().queue_callback(
      [holder, callback = std::move(callback)] {
        holder->reset();
        callback();
      });
  return true;
}

}  // namespace aliquot
