// Describes, locks and repoints tensors' storages.
//
// A storage that does not own ordinary memory has a *descriptor*, a StorageInfo, which says what it
// stands for. The descriptor is the context of the storage's data pointer and is recognised by its
// deleter, so it is shared by all views, is freed with the storage, and is found with no table.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <variant>

#include "base/layout.h"
#include "internals/tensors.h"

namespace aliquot {

class MaterializedWeight;
class ShardedParams;
struct ShardedActivation;
struct TiledStorage;

/// The descriptor of a prepared parameter's storage, which has data only while it is unsharded.
struct Tag {
  std::weak_ptr<ShardedParams> owner;
  int parameter = 0;
  /// The storage is a placeholder for the parameter's gradient, and never has data.
  bool gradient = false;
  /// The parameter is non-local (on another stage, or tensor-parallel), and never has data here.
  bool non_local = false;
};

/// The descriptor of a tensor-parallel activation, whose storage has the whole tensor's size.
using ShardedActivationInfo = std::shared_ptr<ShardedActivation>;

/// The descriptor of a plan's fake tensor, whose data are `pages` that read as zeros.
struct FakeInfo {
  std::shared_ptr<void> pages;
};

/// The descriptor of a non-local parameter's whole copy. It expires when `gathered` ends.
using MaterializedInfo = std::weak_ptr<MaterializedWeight>;

/// The descriptor of a tiled tensor, whose storage has the whole tensor's size.
using TiledInfo = std::shared_ptr<TiledStorage>;

using StorageInfo = std::variant<Tag, ShardedActivationInfo, FakeInfo, MaterializedInfo, TiledInfo>;

/// Frees what `storage` held, gives it a descriptor, and points it to `data`, which `info` owns.
void describe_storage(const c10::Storage& storage, StorageInfo info, void* data = nullptr);

namespace detail {
void delete_descriptor(void* context);
std::optional<StorageInfo> copy_storage_info(StorageId storage);
}  // namespace detail

/// One comparison, and no lock. That is sound as a storage's deleter is written only when it gains
/// or loses its descriptor, and never when it is repointed.
inline bool has_descriptor(const c10::Storage& storage) {
  return storage && storage_id(storage)->_mutable_data_ptr_no_checks().get_deleter() ==
                        &detail::delete_descriptor;
}

inline bool has_descriptor(const at::Tensor& tensor) {
  return has_descriptor(storage_of(tensor));
}

/// A copy of the descriptor of `tensor`'s storage, if it is an `Info`. Thread-safe.
template <class Info>
std::optional<Info> find_info(const at::Tensor& tensor) {
  if (!has_descriptor(tensor)) return std::nullopt;
  std::optional<StorageInfo> info = detail::copy_storage_info(storage_id(tensor));
  if (!info || !std::holds_alternative<Info>(*info)) return std::nullopt;
  return std::get<Info>(*std::move(info));
}
inline std::optional<Tag> find_tag(const at::Tensor& tensor) {
  return find_info<Tag>(tensor);
}

inline bool is_tiled(const at::Tensor& tensor) {
  return find_info<TiledInfo>(tensor).has_value();
}

/// A storage of `bytes` that has no memory yet.
c10::Storage new_storage(int64_t bytes, at::Device device);

/// Points a storage with a descriptor to `memory`, which it keeps alive. Views follow, and versions
/// stay. Its earlier memory stays alive too if a NumPy array was made of it.
/// If `memory` stands for the elements from `first` on, no others may be touched.
void point_storage(const c10::Storage& storage, const at::Tensor& memory, int64_t first = 0);
/// The storage that owns the memory that `storage` points to, which torch's allocator knows.
c10::Storage allocation_of(const c10::Storage& storage);

/// Replaces a storage's descriptor by its own copy of `memory`. NumPy arrays' memory stays alive.
void detach_storage(const c10::Storage& storage, const at::Tensor& memory);

/// Gives `to` the memory of `from`, which is left with none. Sizes stay.
void move_memory(const c10::Storage& from, const c10::Storage& to);

/// While a storage is locked, anything that asks for its data pointer throws `message`.
void lock_storage(const c10::Storage& storage, const std::string& message);
void unlock_storage(const c10::Storage& storage);
/// Locks a storage with the message that it was last locked with, and allocates nothing.
void relock_storage(const c10::Storage& storage);

/// Whether a NumPy array may point to the memory of a storage with a descriptor.
bool is_exported(const c10::Storage& storage);
/// Whether a NumPy array may point to `memory`, which `storage` pointed to before.
bool was_exported(const c10::Storage& storage, const at::Tensor& memory);
/// Frees the memory that was kept for NumPy arrays, if `storage` and `user` are all that hold it.
void free_exported(const c10::Storage& storage, const at::Tensor& user);

/// A tensor on `storage` with the sizes and strides of `like`.
at::Tensor view_storage(const c10::Storage& storage, at::ScalarType type, const at::Tensor& like);

/// A tensor on a CPU `storage`, made without the dispatcher.
at::Tensor cpu_tensor_on(c10::Storage storage, at::ScalarType type, const at::Tensor& like);
/// The bytes from the first element of a tensor with the geometry of `like` to its last.
int64_t span_bytes(const at::Tensor& like, at::ScalarType type);

/// A tensor like `tensor` in every way but its storage, and unknown to autograd.
at::Tensor on_storage(const at::Tensor& tensor, const c10::Storage& storage);

/// The range of its storage's elements from the first of `view` to the last.
Range extent_of(const at::Tensor& view);

/// Whether `tensor` is a view of `storage`, which may be locked.
bool lies_in(const at::Tensor& tensor, const c10::Storage& storage);

/// Gives `tensor` the storage and dtype of `other`, unknown to autograd. Their shapes must match.
void show_instead(const at::Tensor& tensor, const at::Tensor& other);

/// A meta tensor: like `tensor`, and on its device, but with an empty storage.
at::Tensor meta_like(const at::Tensor& tensor);
/// All of a storage, as a tensor of bytes.
at::Tensor whole_storage(const c10::Storage& storage);
/// Uninitialised memory, allocated unseen by the layers.
c10::Storage allocate_storage(int64_t bytes, at::Device device);

}  // namespace aliquot
