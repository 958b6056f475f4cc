// Tensor parallelism, for a model that has not been edited.
#pragma once

#include "base/holding.h"
#include "comm/mesh.h"
#include "params/binding.h"

namespace aliquot {

/// Runs the operators that meet the model's split weights on each rank's part, for as long as the
/// result lives. `holdings` are by parameter. With `recomputing`, the ranks divide among them what
/// is kept to recompute from.
std::shared_ptr<void> run_tensor_parallel(const std::shared_ptr<Binding>& binding,
                                          const std::shared_ptr<Mesh>& mesh,
                                          const std::vector<Holding>& holdings, bool recomputing);

/// Whether `tensor` is an activation of which this rank has only a part.
bool is_split(const at::Tensor& tensor);

/// Collective among the tensor-parallel ranks if it `is_split`. It is an ordinary tensor from then
/// on, as are all that share its storage, and gradients flow through it.
void make_whole(const at::Tensor& tensor);

}  // namespace aliquot
