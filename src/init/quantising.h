// What lets a library quantise a model as it is read, under `empty_weights`.
//
// A file's tensors are deferred, and the tape reads them when it needs them. The library's own code
// quantises one, and the codes and scales are then deferred in their turn.
#pragma once

#include <ATen/core/Tensor.h>

#include "checkpoint/tensors.h"

namespace aliquot {

/// A deferred tensor on the CPU. Reading it throws if its file has changed meanwhile.
at::Tensor defer_read(const FileTensor& tensor);
/// Nothing unless `tensor` is deferred, and is such a tensor or a cast of one. The source's name
/// says which file it is in, and how it was cast.
std::optional<Source> deferred_source(const at::Tensor& tensor);

/// `defer` for tensors that come of one computation, which one replay then serves.
void defer_together(const std::vector<at::Tensor>& tensors);

/// Whether `recompute_from` can give these `results`.
bool can_recompute_from(const at::Tensor& origin, const std::vector<at::Tensor>& results);
/// What `results` would be if `origin`, from which they were computed, had been `value`.
std::vector<at::Tensor> recompute_from(const at::Tensor& origin, const at::Tensor& value,
                                       const std::vector<at::Tensor>& results);

}  // namespace aliquot
