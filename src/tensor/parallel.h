// Tensor parallelism for an unedited model. See [Note: tensor parallelism], in tp_group.h.
#pragma once

#include "base/placement.h"
#include "comm/mesh.h"
#include "params/sharded_params.h"

namespace aliquot {

class ReplicaCheck;

/// Null without tensor parallelism. While the result lives, operators on the model's sharded
/// weights run on local shards. `placements` is indexed by parameter. With `recomputing`, the ranks
/// partition the activations that are kept to recompute from.
std::shared_ptr<ReplicaCheck> run_tensor_parallel(const std::shared_ptr<ShardedParams>& params,
                                                  const std::shared_ptr<Mesh>& mesh,
                                                  const std::vector<ParameterPlacement>& placements,
                                                  bool recomputing);

/// Whether `tensor` is an activation of which this rank has only a shard.
bool is_split(const at::Tensor& tensor);

/// If `tensor` `is_split`, all-gathers it in place: collective over the tensor-parallel group. It
/// and all that share its storage are then ordinary tensors, and gradients flow through them.
void make_whole(const at::Tensor& tensor);

}  // namespace aliquot
