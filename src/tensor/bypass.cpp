#include "tensor/bypass.h"

#include "internals/nodes.h"
#include "tensor/sharded_activation.h"

namespace aliquot {
namespace {

bool wants_whole_gradient(const NodePtr& node) {
  const auto& chosen = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = chosen.find(node.get());
  if (found != chosen.end() && found->second.captures_) return true;
  if (!is_accumulator(node.get())) return has_any_hooks(*node);
  // The engine's own hooks are on the node.
  return (found != chosen.end() && found->second.needed_) ||
         has_gradient_hooks(leaf_of(node.get()));
}

}  // namespace

at::Tensor part_in_place_of(const at::Tensor& whole, const at::Tensor& part, const Split& split,
                            const std::shared_ptr<TensorParallelGroup>& tp_group) {
  if (!is_recorded(whole) || !part.requires_grad()) return part;
  std::vector<NodePtr> bypassed;
  bypassed.push_back(behind_views(whole, &bypassed));
  const auto route = [bypassed = std::move(bypassed), split,
                      tp_group](TensorList given) -> TensorList {
    if (!given[0].defined() || std::ranges::none_of(bypassed, wants_whole_gradient))
      return {given[0], {}};
    return {at::Tensor(), tp_group->join(given[0], split)};
  };
  at::Tensor result = without_history(part);
  give_history(result, make_node("PartInPlaceOfWholeBackward",
                                 {gradient_edge(part), gradient_edge(whole)}, route));
  return result;
}

bool may_be_bypassed(Node& node) {
  const std::string name = node.name();
  if (name == kBridgeName) return true;
  return std::ranges::any_of(
             std::array{"View", "UnsafeView", "ReshapeAlias", "TBackward", "Transpose", "Permute",
                        "Slice", "Select", "Split", "Unbind", "Expand", "Squeeze", "Unsqueeze",
                        "Alias", "AsStrided"},
             [&](const char* view) { return name.starts_with(view); }) &&
         is_torchs_own(node);
}

}  // namespace aliquot
