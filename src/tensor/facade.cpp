#include "tensor/facade.h"

#include <c10/util/accumulate.h>

#include "base/error.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "tensor/parallel.h"

namespace aliquot {

struct FacadeState {
  Scattered scattered;
  NodePtr bridge = {};
};

namespace {

constexpr const char* kFacadeRefusal =
    "this tensor is split among the tensor-parallel ranks, and this code reads its memory "
    "directly, as torch.save, deepcopy and custom kernels do, or runs on a thread that has not "
    "called the model. Call its .detach() first, on all of those ranks, which makes it whole; or "
    "give the layer that made it the style \"whole\" in tensor_plan=";

/// Null unless `tensor` is still sharded. The state lives as long as the tensor's storage.
FacadeState* facade_state(const at::Tensor& tensor) {
  const std::optional<FacadeInfo> info = find_info<FacadeInfo>(tensor);
  return info && !has_data(storage_of(tensor)) ? info->get() : nullptr;
}

/// The tensor whose history autograd's views of `tensor`'s storage follow.
at::Tensor base_of_views(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

void build_bridge(FacadeState& state, const at::Tensor& root) {
  const Scattered& scattered = state.scattered;
  const std::optional<Window> window = scattered.window(root);
  TORCH_INTERNAL_ASSERT(window.has_value());
  state.bridge = scattered.team->node_before(kBridgeName, scattered.part(root),
                                             [split = window->split](Team& team, auto& gradient) {
                                               team.replicas().add_gradient(gradient);
                                               return team.take(gradient, split);
                                             });
  give_history(root, state.bridge);
}

}  // namespace

at::Tensor make_facade(const std::shared_ptr<Team>& team, const at::Tensor& local,
                       const Split& split, const DimOrder& order) {
  if (local.numel() == 0) return team->join(local, split);
  c10::DimVector sizes(local.sizes());
  sizes[split.dim] = total_length(split);
  auto state = std::make_shared<FacadeState>(
      FacadeState{{team, Strided::dense(sizes, order), split, local}});
  // A write to a view of the shard must reach the shard, so that no view may need a copy.
  if (const at::Tensor inside = without_history(local).permute(order); !inside.is_contiguous()) {
    DimOrder back = order_of(order);
    std::reverse(back.begin(), back.end());
    state->scattered.local = local.permute(order).contiguous().permute(back);
  }

  const Unintercepted plain;
  const c10::Storage storage =
      new_storage(c10::multiply_integers(sizes) * local.element_size(), local.device());
  at::Tensor facade = view_storage(storage, local.scalar_type(), local);
  set_geometry(facade, sizes, state->scattered.whole.strides);
  if (local.requires_grad()) build_bridge(*state, facade);
  describe_storage(storage, std::move(state));
  lock_storage(storage, kFacadeRefusal);
  return facade;
}

bool is_split(const at::Tensor& tensor) {
  return facade_state(tensor) != nullptr;
}

std::shared_ptr<Team> team_of_facade(const at::Tensor& tensor) {
  const FacadeState* state = facade_state(tensor);
  return state != nullptr ? state->scattered.team : nullptr;
}

void make_whole(const at::Tensor& tensor) {
  FacadeState* state = facade_state(tensor);
  if (state == nullptr) return;
  const Unintercepted plain;
  Scattered data = state->scattered;
  data.local = without_history(data.local);
  const at::Tensor whole = data.collect();
  *state = {};
  point_storage(storage_of(tensor), whole);
  unlock_storage(storage_of(tensor));
}

const Scattered* behind_facade(const at::Tensor& tensor) {
  const FacadeState* state = facade_state(tensor);
  if (state == nullptr) return nullptr;
  if (!c10::GradMode::is_enabled()) return &state->scattered;
  if (tensor.requires_grad() != state->scattered.local.requires_grad()) return nullptr;
  if (tensor.requires_grad() &&
      (behind_views(tensor) != state->bridge || has_any_hooks(*state->bridge))) {
    return nullptr;
  }
  return &state->scattered;
}

bool can_write_part(const at::Tensor& tensor) {
  const Scattered* scattered = behind_facade(tensor);
  if (scattered == nullptr || !scattered->window(base_of_views(tensor))) return false;
  // Autograd does not see such a write, and the part's views would not know that.
  return c10::GradMode::is_enabled() || !scattered->local.requires_grad();
}

void note_write(const at::Tensor& tensor) {
  FacadeState& state = *facade_state(tensor);
  if (!tensor.is_inference()) increment_version(tensor);
  if (is_recorded(state.scattered.local)) build_bridge(state, base_of_views(tensor));
}

}  // namespace aliquot
