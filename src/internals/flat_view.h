#pragma once

#include <ATen/core/Tensor.h>

namespace aliquot {

/// `size` consecutive elements of a dense tensor's memory, from its element `begin` on. It is no
/// operator, which makes it several times quicker than `narrow`, and autograd does not know of it.
inline at::Tensor flat_view(const at::Tensor& dense, int64_t begin, int64_t size) {
  TORCH_INTERNAL_ASSERT(dense.is_non_overlapping_and_dense());
  TORCH_INTERNAL_ASSERT(begin >= 0 && size >= 0 && begin + size <= dense.numel());
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(dense.storage()), dense.key_set(), dense.dtype());
  view.unsafeGetTensorImpl()->set_storage_offset(dense.storage_offset() + begin);
  view.unsafeGetTensorImpl()->set_sizes_contiguous({size});
  return view;
}

}  // namespace aliquot
