// A tensor-parallel activation as the program sees it, like a DTensor: a tensor of the global
// shape, whose locked storage has no data and a descriptor with the local shard. Views work on it.
//
// An operator with a sharding rule uses the shard and its history, and bypasses the global
// tensor's. That history is one node, the *bridge*, which slices a full gradient for the shard once
// the tensor has been all-gathered.
#pragma once

#include "tensor/sharded_tensor.h"

namespace aliquot {

inline constexpr const char* kBridgeName = "SplitActivationBackward";

/// A new sharded tensor, of which `local` is this rank's shard.
at::Tensor make_sharded_activation(const std::shared_ptr<TensorParallelGroup>& tp_group,
                                   const at::Tensor& local, const Split& split,
                                   const DimOrder& order);

/// The tensor-parallel group of `tensor`. Null unless it is a sharded activation.
std::shared_ptr<TensorParallelGroup> tp_group_of_activation(const at::Tensor& tensor);

/// Null unless `tensor` is sharded, and using its local shard would be the same to autograd.
const ShardedTensor* activation_shard(const at::Tensor& tensor);

/// Whether an in-place operator on `tensor` may write its local shard instead.
bool can_write_part(const at::Tensor& tensor);
/// After a write to the local shard of `tensor`: advances its version and its history.
void note_write(const at::Tensor& tensor);

}  // namespace aliquot
