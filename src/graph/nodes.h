// Walks autograd's graph, and hooks it for a while.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "graph/hooks.h"

namespace aliquot {

using torch::autograd::Node;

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

/// The hook lasts as long as the result does.
inline std::shared_ptr<void> add_passing_hook(Node* node,
                                              std::function<TensorList(const TensorList&)> body) {
  node->add_pre_hook(pre_hook(std::move(body)));
  const void* hook = node->pre_hooks().back().get();
  return {nullptr, [owner = node->getptr(), hook](void*) {
            std::erase_if(owner->pre_hooks(),
                          [&](const auto& other) { return other.get() == hook; });
          }};
}

}  // namespace aliquot
