// The identity and the private fields of tensors and storages.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

namespace aliquot {

/// Equal for all handles of one tensor, and for all views of one storage. Once the object has been
/// freed, another may get its id.
using TensorId = c10::TensorImpl*;
using StorageId = c10::StorageImpl*;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// The storage of `tensor`; null if it has none, where `Tensor::storage` throws.
inline const c10::Storage& storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

inline TensorId tensor_id(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl();
}
inline TensorId tensor_id(const WeakTensor& tensor) {
  return tensor._unsafe_get_target();
}
inline StorageId storage_id(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}
inline StorageId storage_id(const at::Tensor& tensor) {
  return storage_id(storage_of(tensor));
}
inline StorageId storage_id(const WeakStorage& storage) {
  return storage._unsafe_get_target();
}
inline const void* generator_id(const at::Generator& generator) {
  return generator.unsafeGetGeneratorImpl();
}

/// Whether `tensor` stands for a Python scalar, which takes no part in type promotion.
inline bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor_id(tensor)->is_wrapped_number();
}

/// The tensor that autograd takes `tensor` for a view of, or else `tensor`.
inline at::Tensor base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

/// Whether autograd would record an operator on `tensor` now.
inline bool is_recorded(const at::Tensor& tensor) {
  return tensor.requires_grad() && c10::GradMode::is_enabled();
}

/// What autograd compares to notice that a saved tensor was written in place.
inline const c10::VariableVersion& version_counter(const at::Tensor& tensor) {
  return tensor_id(tensor)->version_counter();
}
inline void set_version_counter(const at::Tensor& tensor, const c10::VariableVersion& counter) {
  tensor_id(tensor)->set_version_counter(counter);
}
inline void increment_version(const at::Tensor& tensor) {
  tensor_id(tensor)->bump_version();
}

/// Like `as_strided_`, but it is no operator, and does not look at the storage.
inline void set_geometry(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<int64_t> offset = std::nullopt) {
  tensor_id(tensor)->set_sizes_and_strides(sizes, strides, offset);
}
/// Gives `tensor` row-major strides. It is no operator, and does not look at the storage.
inline void set_contiguous(const at::Tensor& tensor) {
  tensor_id(tensor)->empty_tensor_restride(at::MemoryFormat::Contiguous);
}
/// Like `set_`, but it is no operator, and takes a storage of any size.
inline void set_storage(const at::Tensor& tensor, c10::Storage storage) {
  tensor_id(tensor)->set_storage_keep_dtype(std::move(storage));
}

/// `size` consecutive elements of a dense tensor's memory, from its element `begin` on. It is no
/// operator, which makes it several times quicker than `narrow`, and autograd does not know of it.
inline at::Tensor flat_view(const at::Tensor& dense, int64_t begin, int64_t size) {
  TORCH_INTERNAL_ASSERT(dense.is_non_overlapping_and_dense());
  TORCH_INTERNAL_ASSERT(begin >= 0 && size >= 0 && begin + size <= dense.numel());
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(dense.storage()), dense.key_set(), dense.dtype());
  tensor_id(view)->set_storage_offset(dense.storage_offset() + begin);
  tensor_id(view)->set_sizes_contiguous({size});
  return view;
}

/// False for a storage that has a size and no memory. It does not throw if that is locked.
inline bool has_data(const c10::Storage& storage) {
  return storage_id(storage)->_mutable_data_ptr_no_checks().get() != nullptr;
}

}  // namespace aliquot
