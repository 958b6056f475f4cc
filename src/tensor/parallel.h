// Tensor parallelism for an unedited model. See [Note: tensor parallelism], in tp_group.h.
#pragma once

#include "base/placement.h"
#include "comm/mesh.h"
#include "params/sharded_params.h"

namespace aliquot {

/// While the result lives, operators on the model's sharded weights run on local shards.
/// `placements` is indexed by parameter. With `recomputing`, the ranks partition the activations
/// that are kept to recompute from.
std::shared_ptr<void> run_tensor_parallel(const std::shared_ptr<ShardedParams>& params,
                                          const std::shared_ptr<Mesh>& mesh,
                                          const std::vector<ParameterPlacement>& placements,
                                          bool recomputing);

/// Whether `tensor` is an activation of which this rank has only a shard.
bool is_split(const at::Tensor& tensor);

/// All-gathers `tensor` in place if it `is_split`, which is collective over the tensor-parallel
/// group. It is an ordinary tensor from then on, as are all that share its storage, and gradients
/// flow through it.
void make_whole(const at::Tensor& tensor);

}  // namespace aliquot
