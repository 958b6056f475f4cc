#pragma once

// Between a tensor that the context-parallel ranks share and this rank's part of it, as with
// DTensor's `to_local` and `from_local`. For code that moves data itself. None needs a Session, and
// autograd sees none.

#include "tiles/workspace.h"

namespace aliquot::tiles {

/// Null unless `tensor` is split among the ranks of a context group, or is computed from one that
/// is.
std::shared_ptr<ContextGroup> context_of(const at::Tensor& tensor);

/// How the ranks share `tensor`; without runs if they do not.
Split split_of(const at::Tensor& tensor);

/// Collective if the tensor is shared. This rank's part by `split` as an ordinary, contiguous
/// tensor; all of it for a split without runs. It may be `tensor` itself.
at::Tensor to_local(const std::shared_ptr<Workspace>& workspace, const at::Tensor& tensor,
                    const Split& split);

/// A contiguous tensor of which `local` is this rank's part, or `local` for a split without runs.
at::Tensor from_local(const std::shared_ptr<Workspace>& workspace, const at::Tensor& local,
                      const Split& split);

/// Collective. Gives `change` this rank's part of `tensor`, and takes what it gives for the part of
/// the result, which has the same size along the split. That is never dimension `uncut`.
at::Tensor map_local(const at::Tensor& tensor,
                     const std::function<at::Tensor(const at::Tensor&)>& change,
                     int64_t uncut = -1);

/// A tiled tensor that shows all of a tiled tensor's storage, and is contiguous.
at::Tensor storage_as_tensor(const at::Tensor& tensor);

/// Gives `storage` the elements of `tensor`, which is contiguous and fills its own storage.
void take_elements(const c10::Storage& storage, const at::Tensor& tensor);

}  // namespace aliquot::tiles
