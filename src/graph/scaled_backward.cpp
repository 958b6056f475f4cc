#include "graph/scaled_backward.h"

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/graph_task.h>

#include "graph/binding.h"
#include "graph/nodes.h"

namespace aliquot {
namespace {

// Not per thread: on an accelerator the pass runs on autograd's threads.
struct Running {
  BackwardEnd end;
  double scale = 1;
  double given_scale = 1;
};

Running& running() {
  static auto* const kRunning = new Running();
  return *kRunning;
}

bool returns_gradients() {
  const auto* info = torch::autograd::get_current_graph_task_exec_info();
  return std::any_of(info->begin(), info->end(),
                     [](const auto& entry) { return entry.second.captures_ != nullptr; });
}

std::shared_ptr<void> unscale_at(Node* leaf, double scale) {
  return add_passing_hook(leaf, [scale](TensorList gradients) {
    if (gradients[0].defined()) gradients[0] = gradients[0] / scale;
    return gradients;
  });
}

/// Gives the factor for the pass that is starting at `root`.
double begin_scaling(Node* root) {
  if (running().end.armed() || returns_gradients()) return 1;
  const std::unordered_set<Node*> nodes = reachable_from(root);
  const auto* in_pass = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (!std::all_of(in_pass->begin(), in_pass->end(), [&](Node* n) { return nodes.contains(n); })) {
    return 1;
  }
  const auto bindings = Binding::all();
  std::optional<double> scale;
  std::vector<Node*> other_leaves;
  for (Node* node : nodes) {
    if (!is_accumulator(node)) continue;
    const auto owner = std::find_if(bindings.begin(), bindings.end(),
                                    [&](const auto& each) { return each->gradients().owns(node); });
    if (owner == bindings.end()) {
      other_leaves.push_back(node);
    } else if ((*owner)->traits().loss_scaled) {
      const double own = (*owner)->gradients().loss_scale();
      scale = std::min(own, scale.value_or(own));
    }
  }
  if (!scale) return 1;
  auto hooks = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (Node* leaf : other_leaves) hooks->push_back(unscale_at(leaf, *scale));
  running().end.arm([hooks] { hooks->clear(); });
  return running().scale = *scale;
}

}  // namespace

void watch_seed(const at::Tensor& loss, const at::Tensor& seed) {
  if (!loss.requires_grad() || !loss.grad_fn() || loss.numel() != 1 || !seed.has_storage() ||
      in_backward())
    return;
  const auto bindings = Binding::all();
  if (std::none_of(bindings.begin(), bindings.end(),
                   [](const auto& binding) { return binding->traits().loss_scaled; })) {
    return;
  }
  Node* root = loss.grad_fn().get();
  root->add_pre_hook(pre_hook([root, seed, index = loss.output_nr()](TensorList gradients) {
    // By storage, as torch's factories hand out a new tensor over the one that was made.
    const at::Tensor& given = gradients[index];
    if (!lies_in(given, seed.storage())) return gradients;
    if (const double scale = begin_scaling(root); scale != 1) gradients[index] = given * scale;
    return gradients;
  }));
}

ScaledAlready::ScaledAlready(double scale) {
  running().given_scale = scale;
}

ScaledAlready::~ScaledAlready() {
  running().given_scale = 1;
}

double backward_scale() {
  return running().end.armed() ? running().scale : running().given_scale;
}

}  // namespace aliquot
