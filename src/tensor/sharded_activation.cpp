#include "tensor/sharded_activation.h"

#include <c10/util/accumulate.h>

#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "tensor/parallel.h"
#include "tiles/local_tensor.h"

namespace aliquot {

struct ShardedActivation {
  ShardedTensor sharded;
  NodePtr bridge = {};
};

namespace {

constexpr const char* kShardedRawRead =
    "this tensor is split among the tensor-parallel ranks, and this code reads its memory "
    "directly, as torch.save, deepcopy and custom kernels do, or runs on a thread that has not "
    "called the model. Call its .detach() first, on all of those ranks, which makes it whole; or "
    "give the layer that made it the style \"whole\" in tensor_plan=";

/// Null unless `tensor` is still sharded. The state lives as long as the tensor's storage.
ShardedActivation* sharded_activation(const at::Tensor& tensor) {
  const std::optional<ShardedActivationInfo> info = find_info<ShardedActivationInfo>(tensor);
  return info && !has_data(storage_of(tensor)) ? info->get() : nullptr;
}

void build_bridge(ShardedActivation& state, const at::Tensor& root) {
  const ShardedTensor& sharded = state.sharded;
  const std::optional<Window> window = sharded.window(root);
  TORCH_INTERNAL_ASSERT(window.has_value());
  state.bridge = sharded.tp_group->slicing_node(kBridgeName, sharded.part(root), window->split);
  give_history(root, state.bridge);
}

}  // namespace

at::Tensor make_sharded_activation(const std::shared_ptr<TensorParallelGroup>& tp_group,
                                   const at::Tensor& local, const Split& split,
                                   const DimOrder& order) {
  if (local.numel() == 0) return tp_group->join(local, split);
  c10::DimVector sizes(local.sizes());
  sizes[split.dim] = total_length(split);
  auto state = std::make_shared<ShardedActivation>(
      ShardedActivation{{tp_group, Geometry::dense(sizes, order), split, local}});
  // A write to a view of the shard must reach the shard, so that no view may need a copy.
  if (!without_history(local).permute(order).is_contiguous())
    state->sharded.local =
        local.permute(order).contiguous().movedim(contiguous_order(local.dim()), order);

  const Unintercepted plain;
  const c10::Storage storage =
      new_storage(c10::multiply_integers(sizes) * local.element_size(), local.device());
  at::Tensor global = view_storage(storage, local.scalar_type(), local);
  set_geometry(global, sizes, state->sharded.whole.strides);
  if (local.requires_grad()) build_bridge(*state, global);
  describe_storage(storage, std::move(state));
  lock_storage(storage, kShardedRawRead);
  return global;
}

bool is_split(const at::Tensor& tensor) {
  return sharded_activation(tensor) != nullptr;
}

std::shared_ptr<TensorParallelGroup> tp_group_of_activation(const at::Tensor& tensor) {
  const ShardedActivation* state = sharded_activation(tensor);
  return state != nullptr ? state->sharded.tp_group : nullptr;
}

void make_whole(const at::Tensor& tensor) {
  ShardedActivation* state = sharded_activation(tensor);
  if (state == nullptr) return;
  const Unintercepted plain;
  const at::Tensor whole = state->sharded.collect();
  *state = {};
  if (is_tiled(whole)) return tiles::take_elements(storage_of(tensor), whole);
  point_storage(storage_of(tensor), whole);
  unlock_storage(storage_of(tensor));
}

const ShardedTensor* activation_shard(const at::Tensor& tensor) {
  const ShardedActivation* state = sharded_activation(tensor);
  if (state == nullptr) return nullptr;
  if (!c10::GradMode::is_enabled()) return &state->sharded;
  if (tensor.requires_grad() != state->sharded.local.requires_grad()) return nullptr;
  if (!tensor.requires_grad()) return &state->sharded;
  const bool unhooked = behind_views(tensor) == state->bridge && !has_any_hooks(*state->bridge);
  return unhooked ? &state->sharded : nullptr;
}

bool can_write_part(const at::Tensor& tensor) {
  const ShardedTensor* sharded = activation_shard(tensor);
  if (sharded == nullptr || !sharded->window(base_of(tensor))) return false;
  // Autograd does not see such a write, and the part's views would not know that.
  return c10::GradMode::is_enabled() || !sharded->local.requires_grad();
}

void note_write(const at::Tensor& tensor) {
  ShardedActivation& state = *sharded_activation(tensor);
  if (!tensor.is_inference()) increment_version(tensor);
  if (is_recorded(state.sharded.local)) build_bridge(state, base_of(tensor));
}

}  // namespace aliquot
