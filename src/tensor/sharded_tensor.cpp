#include "tensor/sharded_tensor.h"

#include "internals/nodes.h"

namespace aliquot {
namespace {

at::Tensor in_memory_order(const at::Tensor& tensor, const DimOrder& order) {
  return std::is_sorted(order.begin(), order.end()) ? tensor : tensor.permute(order);
}

}  // namespace

std::optional<Window> ShardedTensor::window(const at::Tensor& view) const {
  if (view.dtype() != local.dtype() || view.is_conj() || view.is_neg()) return std::nullopt;
  const Geometry place = geometry_of(view);
  if (place == whole) return Window{split, {}};
  return locate(whole, split, place, tp_group->rank(), tp_group->size());
}

at::Tensor ShardedTensor::part(const at::Tensor& view) const {
  if (geometry_of(view) == whole) return local;
  const std::optional<Window> found = window(view);
  TORCH_INTERNAL_ASSERT(found.has_value());
  return restride(in_memory_order(local, order_of(whole.strides)).contiguous(), found->local);
}

at::Tensor ShardedTensor::collect() const {
  const DimOrder order = order_of(whole.strides);
  const auto dim = std::find(order.begin(), order.end(), split.dim) - order.begin();
  return tp_group->join(in_memory_order(without_history(local), order), stretched(split, dim));
}

bool is_torchs_own(const Node& node) {
  return std::string_view(typeid(node).name()).find("generated") != std::string_view::npos;
}

NodePtr behind_views(const at::Tensor& tensor, std::vector<NodePtr>* passed) {
  // Any other of torch's own operators would have made a new storage.
  const auto is_view = [](Node& node) { return node.num_outputs() == 1 && is_torchs_own(node); };
  NodePtr node = gradient_edge(tensor).function;
  while (node && is_view(*node) && !has_any_hooks(*node)) {
    if (passed != nullptr) passed->push_back(node);
    node = NodePtr(node->next_edge(0).function);
  }
  return node;
}

}  // namespace aliquot
