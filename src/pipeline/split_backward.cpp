#include "pipeline/split_backward.h"

#include <algorithm>
#include <unordered_map>

#include "pipeline/base_tensors.h"
#include "tensor/bypass.h"

namespace aliquot {
namespace {

/// Torch's own nodes compute only the gradients whose edges lead somewhere. Others, such as a
/// custom Function's, would do all their work in both dI and dW.
bool has_separable_matmul(const Node& node) {
  const std::string name = node.name();
  return name == "AddmmBackward0" || name == "MmBackward0" || name == "ConvolutionBackward0" ||
         name == "BmmBackward0" || name == "LinearBackward0" ||
         name == "ColumnParallelLinearBackward";
}

/// Each node under `edges`, and whether an inlet lies under it.
std::unordered_map<Node*, bool> find_input_paths(const torch::autograd::edge_list& edges) {
  std::unordered_map<Node*, bool> leads;
  std::vector<std::pair<Node*, size_t>> path;
  const auto enter = [&](Node* node) {
    if (node != nullptr && leads.try_emplace(node, false).second) path.emplace_back(node, 0);
  };
  for (const Edge& edge : edges) {
    for (enter(edge.function.get()); !path.empty();) {
      const auto [node, next] = path.back();
      if (next < node->num_outputs()) {
        ++path.back().second;
        enter(node->next_edge(next).function.get());
        continue;
      }
      path.pop_back();
      const auto to_inlet = [&](const Edge& each) {
        return each.is_valid() && leads[each.function.get()];
      };
      leads[node] = node->num_outputs() == 0 ? BaseTensors::is_inlet(*node)
                                             : std::ranges::any_of(node->next_edges(), to_inlet);
    }
  }
  return leads;
}

/// A node with both inputs and weights under it.
struct Fork {
  NodePtr node;
  torch::autograd::edge_list to_weights;
  TensorList gradients = {};
};

/// A weight that dI reaches by another path gets all of its gradient there, so that its hooks and
/// its sum are those of an unsplit pass. Gives the nodes that dI runs.
std::unordered_set<Node*> rejoin_shared(const Seeds& seeds, std::vector<Fork>& forks) {
  std::unordered_set<Node*> early;
  const auto add = [&](const Edge& edge) {
    if (!early.contains(edge.function.get())) early.merge(reachable_from(edge.function.get()));
  };
  for (const Edge& edge : seeds.edges) add(edge);
  for (size_t before = 0; std::exchange(before, early.size()) != early.size();) {
    for (Fork& fork : forks) {
      for (size_t i = 0; i < fork.to_weights.size(); ++i) {
        Edge& edge = fork.to_weights[i];
        const auto is_early = [&](Node* node) { return early.contains(node); };
        if (!edge.is_valid() || std::ranges::none_of(reachable_from(edge.function.get()), is_early))
          continue;
        add(edge);
        std::swap(edge, fork.node->next_edges()[i]);
      }
    }
  }
  std::erase_if(forks, [](const Fork& fork) {
    return std::ranges::none_of(fork.to_weights, &Edge::is_valid);
  });
  return early;
}

}  // namespace

// dI runs with the forks' edges to weights cut, and dW with their edges to inputs cut.
Seeds run_backward_input(Seeds seeds) {
  const std::unordered_map<Node*, bool> leads = find_input_paths(seeds.edges);
  const auto is_input_path = [&](const Edge& edge) {
    return edge.is_valid() && leads.at(edge.function.get());
  };
  if (std::ranges::none_of(seeds.edges, is_input_path)) return seeds;

  std::vector<Fork> forks;
  for (const auto& [node, on_path] : leads) {
    if (!on_path || !has_separable_matmul(*node)) continue;
    torch::autograd::edge_list to_weights(node->num_outputs());
    for (size_t i = 0; i < to_weights.size(); ++i) {
      if (!is_input_path(node->next_edge(i))) std::swap(to_weights[i], node->next_edges()[i]);
    }
    forks.push_back({node->getptr(), std::move(to_weights)});
  }
  std::unordered_set<Node*> early = rejoin_shared(seeds, forks);
  for (Fork& fork : forks) {
    early.erase(fork.node.get());
    fork.node->add_pre_hook(
        pre_hook([&fork](const TensorList& gradients) { return fork.gradients = gradients; }));
  }
  // Only the forks need their saved tensors for dW.
  for (Node* node : early) {
    // A hook would make tensor parallelism all-gather the gradient for that node.
    if (node->num_outputs() > 0 && !may_be_bypassed(*node))
      node->add_post_hook(post_hook([node] { node->release_variables(); }));
  }
  run_backward(seeds, /*keep_graph=*/true);

  // In the order of an unsplit pass, which prefetching and gradient reduction go by.
  std::ranges::sort(forks, std::greater(),
                    [](const Fork& fork) { return fork.node->sequence_nr(); });
  Seeds rest;
  for (Fork& fork : forks) {
    fork.node->next_edges() = std::move(fork.to_weights);
    // The gradients that were kept have been through the hooks already.
    fork.node->pre_hooks().clear();
    fork.node->tensor_pre_hooks().clear();
    fork.node->retains_grad_hooks().clear();
    for (uint32_t i = 0; i < fork.gradients.size(); ++i) {
      if (!fork.gradients[i].defined()) continue;
      rest.edges.emplace_back(fork.node, i);
      rest.gradients.push_back(std::move(fork.gradients[i]));
    }
  }
  return rest;
}

}  // namespace aliquot
