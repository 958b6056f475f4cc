// Walks autograd's graph, and hooks it for a while.
#pragma once

#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>

#include "internals/hooks.h"

namespace aliquot {

using torch::autograd::Edge;
using torch::autograd::Node;
/// An owning pointer to a node. Torch's releases differ in its kind.
using NodePtr = decltype(Edge::function);

using torch::autograd::impl::grad_accumulator;
using torch::autograd::impl::grad_fn_unsafe;
using torch::autograd::impl::gradient_edge;
using torch::autograd::impl::post_acc_grad_hooks;
using torch::autograd::impl::set_gradient_edge;
using torch::autograd::impl::try_get_grad_accumulator;

/// Makes `node` the one that accumulates the leaf's gradient. For null, autograd makes a new one.
inline void set_accumulator(const at::Tensor& leaf, const NodePtr& node) {
  const auto call = [&]<class Weak>(void (*set)(const at::Tensor&, Weak)) {
    set(leaf, Weak(node));
  };
  call(&torch::autograd::impl::set_grad_accumulator);
}

/// Whether the program has hooked a leaf's gradient, before or after its accumulation.
inline bool has_gradient_hooks(const at::Tensor& leaf) {
  return !torch::autograd::impl::hooks(leaf).empty() || post_acc_grad_hooks(leaf) != nullptr;
}

/// The leaf whose gradient an AccumulateGrad node adds to.
inline const at::Tensor& leaf_of(Node* accumulator) {
  return static_cast<torch::autograd::AccumulateGrad*>(accumulator)->variable;
}

/// A node whose backward is `body`, which gives a gradient for each of `next`.
inline NodePtr make_node(const char* name, torch::autograd::edge_list next,
                         std::function<TensorList(TensorList)> body) {
  struct Lambda final : Node {
    using Node::Node;
    std::string name() const override { return label; }
    TensorList apply(TensorList&& gradients) override { return body(std::move(gradients)); }
    const char* label = nullptr;
    std::function<TensorList(TensorList)> body;
  };
  auto node = std::make_unique<Lambda>();
  node->label = name;
  node->body = std::move(body);
  node->set_next_edges(std::move(next));
  return NodePtr(std::move(node));
}

/// Makes `tensor` the next result of `node`, whatever history it had.
inline void give_history(const at::Tensor& tensor, const NodePtr& node) {
  set_gradient_edge(tensor, {node, node->add_input_metadata(tensor)});
}

inline std::unordered_set<Node*> reachable_from(Node* root) {
  std::unordered_set<Node*> seen{root};
  for (std::vector<Node*> todo{root}; !todo.empty();) {
    Node* node = todo.back();
    todo.pop_back();
    for (const auto& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second)
        todo.push_back(edge.function.get());
    }
  }
  return seen;
}

inline bool is_accumulator(Node* node) {
  return dynamic_cast<torch::autograd::AccumulateGrad*>(node) != nullptr;
}

/// Adds a pre-hook to `node` that lasts as long as the result does.
inline std::shared_ptr<void> add_passing_hook(Node* node,
                                              std::function<TensorList(const TensorList&)> body) {
  node->add_pre_hook(pre_hook(std::move(body)));
  const void* hook = node->pre_hooks().back().get();
  return {nullptr, [owner = node->getptr(), hook](void*) {
            std::erase_if(owner->pre_hooks(),
                          [&](const auto& other) { return other.get() == hook; });
          }};
}

inline bool has_any_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

}  // namespace aliquot
