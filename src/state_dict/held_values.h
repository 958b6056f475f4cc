// Reads a model's whole tensors as they are now, a few MiB at a time.
#pragma once

#include "checkpoint/tensors.h"

namespace aliquot {

/// `tensor` may be a sharded or deferred weight, which is whole only while it is read.
Source source_of_held(const std::string& name, const at::Tensor& tensor);

/// A safetensors file of such tensors. It needs nothing of the other ranks' programs.
void write_held(const NamedTensors& tensors, std::map<std::string, std::string> metadata,
                const Path& path);

}  // namespace aliquot
