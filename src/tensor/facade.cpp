#include "tensor/facade.h"

#include <c10/util/accumulate.h>

#include "base/error.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

constexpr const char* kFacadeRefusal =
    "this tensor is split among the tensor-parallel ranks, and this code reads its memory "
    "directly, as torch.save, deepcopy and custom kernels do, or runs on a thread that has not "
    "called the model. Call its .detach() first, on all of those ranks, which makes it whole; or "
    "give the layer that made it the style \"whole\" in tensor_plan=";

/// The context of a facade's data pointer, known by its deleter.
struct FacadeContext {
  Scattered scattered;
  NodePtr bridge = {};
  /// Once it is whole.
  at::Tensor memory = {};
};

void delete_facade_context(void* pointer) {
  delete static_cast<FacadeContext*>(pointer);
}

FacadeContext* facade_context(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  c10::StorageImpl* storage = storage_id(tensor);
  if (storage == nullptr) return nullptr;
  auto* context =
      storage->_mutable_data_ptr_no_checks().cast_context<FacadeContext>(delete_facade_context);
  return context != nullptr && !context->memory.defined() ? context : nullptr;
}

/// Autograd's views of `root` follow its history.
at::Tensor base_of_views(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

void build_bridge(FacadeContext& context, const at::Tensor& root) {
  const Scattered& scattered = context.scattered;
  const std::optional<Window> window = scattered.window(root);
  TORCH_INTERNAL_ASSERT(window.has_value());
  context.bridge = scattered.team->node_before(kBridgeName, scattered.part(root),
                                               [split = window->split](Team& team, auto& gradient) {
                                                 team.replicas().add_gradient(gradient);
                                                 return team.take(gradient, split);
                                               });
  give_history(root, context.bridge);
}

}  // namespace

at::Tensor make_facade(const std::shared_ptr<Team>& team, const at::Tensor& local,
                       const Split& split, const DimOrder& order) {
  if (local.numel() == 0) return team->join(local, split);
  c10::DimVector sizes(local.sizes());
  sizes[split.dim] = total_length(split);
  auto context = std::make_unique<FacadeContext>(
      FacadeContext{{team, Strided::dense(sizes, order), split, local}});
  // A write to a view of the part must reach the part, so that no view may need a copy.
  if (const at::Tensor inside = without_history(local).permute(order); !inside.is_contiguous()) {
    DimOrder back = order_of(order);
    std::reverse(back.begin(), back.end());
    context->scattered.local = local.permute(order).contiguous().permute(back);
  }

  const Unintercepted plain;
  const c10::Storage storage =
      new_storage(c10::multiply_integers(sizes) * local.element_size(), local.device());
  at::Tensor facade = view_storage(storage, local.scalar_type(), local);
  set_geometry(facade, sizes, context->scattered.whole.strides);
  if (local.requires_grad()) build_bridge(*context, facade);
  storage.unsafeGetStorageImpl()->set_data_ptr_noswap(
      {nullptr, context.release(), delete_facade_context, local.device()});
  lock_storage(storage, kFacadeRefusal);
  return facade;
}

bool is_split(const at::Tensor& tensor) {
  return facade_context(tensor) != nullptr;
}

std::shared_ptr<Team> team_of_facade(const at::Tensor& tensor) {
  const FacadeContext* context = facade_context(tensor);
  return context != nullptr ? context->scattered.team : nullptr;
}

void make_whole(const at::Tensor& tensor) {
  FacadeContext* context = facade_context(tensor);
  if (context == nullptr) return;
  const Unintercepted plain;
  Scattered data = context->scattered;
  data.local = without_history(data.local);
  context->memory = data.collect();
  context->scattered = {};
  context->bridge = {};
  const c10::Storage& storage = storage_of(tensor);
  c10::DataPtr& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  pointer = {context->memory.data_ptr(), pointer.release_context(), delete_facade_context,
             tensor.device()};
  unlock_storage(storage);
}

const Scattered* behind_facade(const at::Tensor& tensor) {
  const FacadeContext* context = facade_context(tensor);
  if (context == nullptr) return nullptr;
  if (!c10::GradMode::is_enabled()) return &context->scattered;
  if (tensor.requires_grad() != context->scattered.local.requires_grad()) return nullptr;
  if (tensor.requires_grad() &&
      (behind_views(tensor) != context->bridge || has_any_hooks(*context->bridge))) {
    return nullptr;
  }
  return &context->scattered;
}

bool can_write_part(const at::Tensor& tensor) {
  const Scattered* scattered = behind_facade(tensor);
  if (scattered == nullptr || !scattered->window(base_of_views(tensor))) return false;
  // Autograd does not see such a write, and the part's views would not know that.
  return c10::GradMode::is_enabled() || !scattered->local.requires_grad();
}

void note_write(const at::Tensor& tensor) {
  FacadeContext& context = *facade_context(tensor);
  if (!tensor.is_inference()) increment_version(tensor);
  if (is_recorded(context.scattered.local)) build_bridge(context, base_of_views(tensor));
}

}  // namespace aliquot
