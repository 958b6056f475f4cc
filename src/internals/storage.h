// Marks, locks and repoints tensors' storages, through torch's internals.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "base/layout.h"

namespace aliquot {

class Binding;

/// Says whose a storage is. Every view of a tensor shares its storage, and so its tag.
struct Tag {
  std::weak_ptr<Binding> owner;
  int parameter = 0;
  /// It stands in for the parameter's gradient and has no data.
  bool gradient = false;
  /// The parameter is on other ranks of a pipeline, or split, and this storage has no data.
  bool hollow = false;
};

/// A storage of `bytes` that has no memory yet.
c10::Storage new_storage(int64_t bytes, at::Device device);

/// Frees what `storage` held, and tags it.
void tag_storage(const c10::Storage& storage, Tag tag);
std::optional<Tag> find_tag(const at::Tensor& tensor);

/// Makes a tagged storage show `memory`, and keep it alive. Views follow, and versions stay. Memory
/// that it showed before stays alive too if a NumPy array was made of it.
void point_storage(const c10::Storage& storage, const at::Tensor& memory);

/// Untags a storage and gives it its own copy of `memory`. What NumPy arrays show stays alive.
void detach_storage(const c10::Storage& storage, const at::Tensor& memory);

/// Gives `to` the memory of `from`, which is left with none. Sizes stay.
void move_memory(const c10::Storage& from, const c10::Storage& to);

/// While it is locked, anything that asks for its data pointer throws `message`.
void lock_storage(const c10::Storage& storage, const std::string& message);
void unlock_storage(const c10::Storage& storage);

/// Whether a NumPy array may show a tagged storage's memory.
bool is_exported(const c10::Storage& storage);
/// Whether one may show `memory`, which the storage showed before.
bool was_exported(const c10::Storage& storage, const at::Tensor& memory);
/// Frees the memory that was kept for NumPy arrays, if `storage` and `user` are all that hold it.
void free_exported(const c10::Storage& storage, const at::Tensor& user);

/// A tensor on `storage` with the sizes and strides of `like`.
at::Tensor view_storage(const c10::Storage& storage, at::ScalarType type, const at::Tensor& like);

/// A tensor like `tensor` in every way but its storage, and unknown to autograd.
at::Tensor on_storage(const at::Tensor& tensor, const c10::Storage& storage);

/// The elements of its storage from the first that `view` shows to the last.
Range extent_of(const at::Tensor& view);

bool lies_in(const at::Tensor& tensor, const c10::Storage& storage);

/// Changes what `tensor` shows, and nothing that autograd knows of it. Sizes and strides must
/// match.
void show_instead(const at::Tensor& tensor, const at::Tensor& other);

/// A tensor like `tensor` with no memory.
at::Tensor outline_of(const at::Tensor& tensor);
/// All of a storage, as a tensor of bytes.
at::Tensor whole_storage(const c10::Storage& storage);
c10::Storage allocate_storage(int64_t bytes, at::Device device);

}  // namespace aliquot
