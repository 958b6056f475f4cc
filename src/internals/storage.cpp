#include "internals/storage.h"

#include <ATen/ops/empty.h>
#include <pthread.h>
#include <torch/version.h>

#include <algorithm>
#include <mutex>

#include "internals/keys.h"

namespace aliquot {
namespace {

/// The context of a tagged storage's data pointer, known by its deleter.
struct Context {
  Tag tag;
  at::Tensor memory = {};
  std::vector<at::Tensor> exported = {};
};

void delete_context(void* context) {
  delete static_cast<Context*>(context);
}

/// Keeps a thread that looks for a tag from seeing a data pointer half replaced.
std::mutex& pointer_mutex() {
  static std::mutex* const kMutex = [] {
    ::pthread_atfork([] { pointer_mutex().lock(); }, [] { pointer_mutex().unlock(); },
                     [] { pointer_mutex().unlock(); });
    return new std::mutex();
  }();
  return *kMutex;
}

/// The old pointer is freed by the caller, outside the lock, as that may need Python.
c10::DataPtr swap_pointer(const c10::Storage& storage, c10::DataPtr pointer) {
  const std::lock_guard lock(pointer_mutex());
  std::swap(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks(), pointer);
  return pointer;
}

/// Null if it is not tagged. The caller locks.
Context* context_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Context>(
      delete_context);
}

bool keeps(const Context& context, const at::Tensor& memory) {
  return std::ranges::any_of(context.exported, [&](const at::Tensor& kept) {
    return kept.const_data_ptr() == memory.const_data_ptr();
  });
}

/// Shows the memory of `own`, and keeps that of `kept` alive.
c10::DataPtr also_keeping(c10::DataPtr own, c10::DataPtr kept) {
  using Both = std::pair<c10::DataPtr, c10::DataPtr>;
  auto* both = new Both(std::move(own), std::move(kept));
  return {both->first.get(), both, [](void* context) { delete static_cast<Both*>(context); },
          both->first.device()};
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 12
// Torch 2.11 can lock a storage and has no call to unlock it. An explicit instantiation may name a
// private member.
bool c10::StorageImpl::*locked_member();
template <auto kMember>
struct Expose {
  friend bool c10::StorageImpl::*locked_member() { return kMember; }
};
template struct Expose<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void unlock(c10::StorageImpl& storage) {
  storage.*locked_member() = false;
}
#else
void unlock(c10::StorageImpl& storage) {
  storage.clear_data_ptr_access_error_msg_();
}
#endif

}  // namespace

c10::Storage new_storage(int64_t bytes, at::Device device) {
  c10::Storage storage = at::empty({0}, at::TensorOptions(at::kByte).device(device)).storage();
  storage.set_nbytes(static_cast<size_t>(bytes));
  return storage;
}

void tag_storage(const c10::Storage& storage, Tag tag) {
  storage.unsafeGetStorageImpl()->set_data_ptr_noswap(
      {nullptr, new Context{std::move(tag)}, delete_context, storage.device()});
}

std::optional<Tag> find_tag(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return std::nullopt;
  const std::lock_guard lock(pointer_mutex());
  const Context* context = context_of(storage);
  if (context == nullptr) return std::nullopt;
  return context->tag;
}

void point_storage(const c10::Storage& storage, const at::Tensor& memory) {
  at::Tensor previous = memory;
  void* data = memory.defined() ? memory.data_ptr() : nullptr;
  const std::lock_guard lock(pointer_mutex());
  c10::DataPtr& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (pointer.get_deleter() != delete_context) return;
  auto* context = static_cast<Context*>(pointer.release_context());
  std::swap(context->memory, previous);
  // Tensor.numpy() marks the storage as not resizable, and nothing else does.
  if (!storage.resizable()) {
    if (previous.defined() && !keeps(*context, previous)) context->exported.push_back(previous);
    storage.unsafeGetStorageImpl()->set_resizable(true);
  }
  pointer = {data, context, delete_context, pointer.device()};
}

void detach_storage(const c10::Storage& storage, const at::Tensor& memory) {
  const c10::Device device = storage.device();
  c10::DataPtr own = swap_pointer(memory.clone().storage(), {nullptr, device});
  if (is_exported(storage)) {
    own = also_keeping(std::move(own), swap_pointer(storage, {nullptr, device}));
    // So that nothing, a later prepare included, takes it to be free of arrays.
    storage.unsafeGetStorageImpl()->set_resizable(false);
  }
  swap_pointer(storage, std::move(own));
  unlock_storage(storage);
}

void move_memory(const c10::Storage& from, const c10::Storage& to) {
  swap_pointer(to, swap_pointer(from, {nullptr, to.device()}));
}

void lock_storage(const c10::Storage& storage, const std::string& message) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void unlock_storage(const c10::Storage& storage) {
  unlock(*storage.unsafeGetStorageImpl());
}

bool is_exported(const c10::Storage& storage) {
  const std::lock_guard lock(pointer_mutex());
  const Context* context = context_of(storage);
  return context != nullptr && (!storage.resizable() || !context->exported.empty());
}

bool was_exported(const c10::Storage& storage, const at::Tensor& memory) {
  const std::lock_guard lock(pointer_mutex());
  const Context* context = context_of(storage);
  return context != nullptr && keeps(*context, memory);
}

void free_exported(const c10::Storage& storage, const at::Tensor& user) {
  c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
  // An array keeps a tensor of its own. A Python object, as torch.save makes, lasts with the
  // storage.
  const size_t others =
      (lies_in(user, storage) ? 1 : 0) + (impl->pyobj_slot()->load_pyobj() != nullptr ? 1 : 0);
  if (storage.use_count() > 1 + others) return;
  std::vector<at::Tensor> freed;
  const std::lock_guard lock(pointer_mutex());
  Context* context = context_of(storage);
  if (context == nullptr) return;
  freed.swap(context->exported);
  if (!storage.resizable()) impl->set_resizable(true);
}

at::Tensor view_storage(const c10::Storage& storage, at::ScalarType type, const at::Tensor& like) {
  const c10::InferenceMode ordinary(false);
  at::Tensor tensor = at::empty({0}, at::TensorOptions(type).device(storage.device()));
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), 0);
  return tensor;
}

at::Tensor on_storage(const at::Tensor& tensor, const c10::Storage& storage) {
  const Unintercepted plain;
  at::Tensor twin = tensor.variable_data();
  twin.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
  twin.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  return twin;
}

Range extent_of(const at::Tensor& view) {
  int64_t last = view.storage_offset();
  for (int64_t dim = 0; dim < view.dim(); ++dim) last += (view.size(dim) - 1) * view.stride(dim);
  return {view.storage_offset(), last + 1};
}

bool lies_in(const at::Tensor& tensor, const c10::Storage& storage) {
  // Not is_alias_of, which asks a locked storage for its data.
  return storage && tensor.defined() &&
         tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() ==
             storage.unsafeGetStorageImpl();
}

void show_instead(const at::Tensor& tensor, const at::Tensor& other) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_and_dtype(other.storage(), other.dtype());
  impl->set_sizes_and_strides(other.sizes(), other.strides(), other.storage_offset());
}

at::Tensor outline_of(const at::Tensor& tensor) {
  return on_storage(tensor, c10::Storage::create_legacy(tensor.device()));
}

at::Tensor whole_storage(const c10::Storage& storage) {
  const Unintercepted plain;
  const c10::InferenceMode ordinary(false);
  at::Tensor tensor = at::empty({0}, at::TensorOptions(at::kByte).device(storage.device()));
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(storage.nbytes())});
  return tensor;
}

c10::Storage allocate_storage(int64_t bytes, at::Device device) {
  const Unintercepted plain;
  return at::empty({bytes}, at::TensorOptions(at::kByte).device(device)).storage();
}

}  // namespace aliquot
