// Whether the result of a matmul or a convolution is stored, or computed each time it is read.
#include <c10/core/GradMode.h>

#include "internals/backward.h"
#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/stored.h"
#include "tiles/storing.h"

namespace aliquot::tiles {
namespace {

bool is_dear(const NodePtr& node) {
  int nodes = 0;
  double flops = 0;
  for_each_upstream(node, [&](const NodePtr& each) {
    const auto* lazy_node = dynamic_cast<const LazyNode*>(each.get());
    if (lazy_node == nullptr || lazy_node->recipe.is_view) return;
    ++nodes;
    flops += lazy_node->recipe.flops;
  });
  return stores_factor(nodes, flops > 0);
}

}  // namespace

NodePtr product(std::vector<NodePtr> inputs,
                const std::function<NodePtr(const std::vector<NodePtr>&)>& make) {
  NodePtr node = make(inputs);
  const Workspace& workspace = Session::workspace();
  if (node->bytes() <= Session::largest_whole())
    return node->sharding.is_split() ? stored(node) : node;
  if (workspace.stores_products) return stored(node);
  int64_t largest = 1;
  for (const NodePtr& input : inputs) largest = std::max(largest, input->bytes());
  const double growth = static_cast<double>(node->bytes()) / static_cast<double>(largest);
  const double flops_per_byte = dynamic_cast<const LazyNode&>(*node).recipe.flops /
                                static_cast<double>(node->options.dtype().itemsize());
  const bool is_read_often = c10::GradMode::is_enabled() || in_backward();
  if (stores_product(growth, flops_per_byte, is_read_often && workspace.cache.has_tier(),
                     workspace.device.is_cpu()))
    return stored(node);
  if (std::ranges::none_of(inputs, is_dear)) return node;
  for (NodePtr& input : inputs) input = is_dear(input) ? stored(input) : input;
  return make(inputs);
}

}  // namespace aliquot::tiles
