#include "internals/storage.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <torch/version.h>

#include <algorithm>
#include <mutex>

#include "base/process_wide.h"
#include "internals/keys.h"

namespace aliquot {
namespace {

/// The context of the data pointer of a storage with a descriptor.
struct Context {
  StorageInfo info;
  at::Tensor memory = {};
  /// Earlier memory that NumPy arrays may still point to.
  std::vector<at::Tensor> exported = {};
};

/// Guards the contexts, so that no thread reads one while another replaces it.
std::mutex& pointer_mutex() {
  struct PointerLock : ProcessState {};
  return process_wide<PointerLock>().mutex;
}

/// The old pointer is freed by the caller, outside the lock, as that may need Python.
c10::DataPtr swap_pointer(const c10::Storage& storage, c10::DataPtr pointer) {
  const std::lock_guard lock(pointer_mutex());
  std::swap(storage_id(storage)->_mutable_data_ptr_no_checks(), pointer);
  return pointer;
}

/// Null if the storage has no descriptor. The caller locks.
Context* context_of(StorageId storage) {
  return storage->_mutable_data_ptr_no_checks().cast_context<Context>(detail::delete_descriptor);
}

bool keeps(const Context& context, const at::Tensor& memory) {
  return std::ranges::any_of(context.exported, [&](const at::Tensor& kept) {
    return kept.const_data_ptr() == memory.const_data_ptr();
  });
}

/// Points to the memory of `own`, and keeps that of `kept` alive.
c10::DataPtr also_keeping(c10::DataPtr own, c10::DataPtr kept) {
  using Both = std::pair<c10::DataPtr, c10::DataPtr>;
  auto* both = new Both(std::move(own), std::move(kept));
  return {both->first.get(), both, [](void* context) { delete static_cast<Both*>(context); },
          both->first.device()};
}

// Torch has no call that changes only the address in a data pointer, and 2.11 has none that unlocks
// a storage. An explicit instantiation may name a private member.
using OwnerMember = c10::detail::UniqueVoidPtr c10::DataPtr::*;
using AddressMember = void* c10::detail::UniqueVoidPtr::*;
OwnerMember private_member(OwnerMember);
AddressMember private_member(AddressMember);
template <auto kMember>
struct Expose {
  friend decltype(kMember) private_member(decltype(kMember)) { return kMember; }
};
template struct Expose<&c10::DataPtr::ptr_>;
template struct Expose<&c10::detail::UniqueVoidPtr::data_>;

/// Leaves the context and the deleter unwritten, as `find_info` reads the deleter with no lock.
void set_address(c10::DataPtr& pointer, void* data) {
  (pointer.*private_member(OwnerMember{})).*private_member(AddressMember{}) = data;
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 12
using FlagMember = bool c10::StorageImpl::*;
FlagMember private_member(FlagMember);
template struct Expose<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void unlock(c10::StorageImpl& storage) {
  storage.*private_member(FlagMember{}) = false;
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

void detail::delete_descriptor(void* context) {
  delete static_cast<Context*>(context);
}

void describe_storage(const c10::Storage& storage, StorageInfo info, void* data) {
  swap_pointer(storage,
               {data, new Context{std::move(info)}, detail::delete_descriptor, storage.device()});
}

std::optional<StorageInfo> detail::copy_storage_info(StorageId storage) {
  const std::lock_guard lock(pointer_mutex());
  const Context* context = context_of(storage);
  if (context == nullptr) return std::nullopt;
  return context->info;
}

void point_storage(const c10::Storage& storage, const at::Tensor& memory, int64_t first) {
  at::Tensor previous = memory;
  void* data = memory.defined()
                   ? static_cast<std::byte*>(memory.data_ptr()) - first * memory.element_size()
                   : nullptr;
  const std::lock_guard lock(pointer_mutex());
  Context* context = context_of(storage_id(storage));
  if (context == nullptr) return;
  std::swap(context->memory, previous);
  // Tensor.numpy() marks the storage as not resizable, and nothing else does.
  if (!storage.resizable()) {
    if (previous.defined() && !keeps(*context, previous)) context->exported.push_back(previous);
    storage_id(storage)->set_resizable(true);
  }
  set_address(storage_id(storage)->_mutable_data_ptr_no_checks(), data);
}

c10::Storage allocation_of(const c10::Storage& storage) {
  std::unique_lock lock(pointer_mutex());
  const Context* context = context_of(storage_id(storage));
  if (context == nullptr || !context->memory.defined()) return storage;
  const c10::Storage pointed_to = context->memory.storage();
  lock.unlock();
  return allocation_of(pointed_to);
}

void detach_storage(const c10::Storage& storage, const at::Tensor& memory) {
  const c10::Device device = storage.device();
  c10::DataPtr own = swap_pointer(memory.clone().storage(), {nullptr, device});
  if (is_exported(storage)) {
    own = also_keeping(std::move(own), swap_pointer(storage, {nullptr, device}));
    // So that nothing, a later prepare included, takes it to be free of arrays.
    storage_id(storage)->set_resizable(false);
  }
  swap_pointer(storage, std::move(own));
  unlock_storage(storage);
}

void move_memory(const c10::Storage& from, const c10::Storage& to) {
  swap_pointer(to, swap_pointer(from, {nullptr, to.device()}));
}

void lock_storage(const c10::Storage& storage, const std::string& message) {
  storage_id(storage)->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void unlock_storage(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage_id(storage);
  std::optional<std::string>& kept = impl.get_extra_meta().custom_data_ptr_error_msg_;
  std::optional<std::string> message = std::move(kept);
  unlock(impl);
  kept = std::move(message);
}

void relock_storage(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage_id(storage);
  impl.release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::move(impl.get_extra_meta().custom_data_ptr_error_msg_));
}

bool is_exported(const c10::Storage& storage) {
  const std::lock_guard lock(pointer_mutex());
  const Context* context = context_of(storage_id(storage));
  return context != nullptr && (!storage.resizable() || !context->exported.empty());
}

bool was_exported(const c10::Storage& storage, const at::Tensor& memory) {
  const std::lock_guard lock(pointer_mutex());
  const Context* context = context_of(storage_id(storage));
  return context != nullptr && keeps(*context, memory);
}

void free_exported(const c10::Storage& storage, const at::Tensor& user) {
  c10::StorageImpl* impl = storage_id(storage);
  // An array has its own tensor. A Python object, as torch.save makes, lasts with the storage.
  const size_t others =
      (lies_in(user, storage) ? 1 : 0) + (impl->pyobj_slot()->load_pyobj() != nullptr ? 1 : 0);
  if (storage.use_count() > 1 + others) return;
  std::vector<at::Tensor> freed;
  const std::lock_guard lock(pointer_mutex());
  Context* context = context_of(storage_id(storage));
  if (context == nullptr) return;
  freed.swap(context->exported);
  if (!storage.resizable()) impl->set_resizable(true);
}

at::Tensor view_storage(const c10::Storage& storage, at::ScalarType type, const at::Tensor& like) {
  const c10::InferenceMode ordinary(false);
  at::Tensor tensor = at::empty({0}, at::TensorOptions(type).device(storage.device()));
  set_storage(tensor, storage);
  set_geometry(tensor, like.sizes(), like.strides(), 0);
  return tensor;
}

at::Tensor cpu_tensor_on(c10::Storage storage, at::ScalarType type, const at::Tensor& like) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(type));
  set_geometry(tensor, like.sizes(), like.strides());
  return tensor;
}

int64_t span_bytes(const at::Tensor& like, at::ScalarType type) {
  return static_cast<int64_t>(
      at::detail::computeStorageNbytes(like.sizes(), like.strides(), c10::elementSize(type)));
}

at::Tensor on_storage(const at::Tensor& tensor, const c10::Storage& storage) {
  const Unintercepted plain;
  at::Tensor twin = tensor.variable_data();
  twin.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
  twin.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  return twin;
}

Range extent_of(const at::Tensor& view) {
  return Range{0, span_bytes(view, at::kByte)}.shifted(view.storage_offset());
}

bool lies_in(const at::Tensor& tensor, const c10::Storage& storage) {
  // Not is_alias_of, which asks a locked storage for its data.
  return storage && storage_id(tensor) == storage_id(storage);
}

void show_instead(const at::Tensor& tensor, const at::Tensor& other) {
  tensor_id(tensor)->set_storage_and_dtype(other.storage(), other.dtype());
  set_geometry(tensor, other.sizes(), other.strides(), other.storage_offset());
}

at::Tensor meta_like(const at::Tensor& tensor) {
  c10::Storage empty = c10::Storage::create_legacy(tensor.device());
  // Its allocator has put it on the current device, whatever the index was.
  empty.set_data_ptr_noswap({nullptr, tensor.device()});
  return on_storage(tensor, empty);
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
