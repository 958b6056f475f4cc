// [Note: tensor parallelism]
// Between operators a tensor is either *whole* (replicated, with the same bits and the same
// complete gradient on every rank) or *split* (sharded along one dimension; a *part* is a local
// shard). There is no partial state: a row-parallel matmul all-reduces at once.
//
// `sum`, `share`, `join` and `take` are Megatron's reduce_from_, copy_to_, gather_from_ and
// scatter_to_tensor_model_parallel_region, and are each other's derivatives in pairs. Autograd runs
// nodes in the reverse of the order in which they were made, so all ranks run the collectives of a
// backward pass in one order.
#pragma once

#include "base/placement.h"
#include "internals/nodes.h"
#include "tensor/partitioned_activations.h"
#include "tensor/replica_check.h"
#include "tensor/replica_sync.h"

namespace aliquot {

std::array<InstalledLayer, 3> install_tensor_parallel_layers();

/// A model's tensor-parallel ranks and their differentiable collectives, for the thread running it.
class TensorParallelGroup : public std::enable_shared_from_this<TensorParallelGroup> {
 public:
  TensorParallelGroup(std::shared_ptr<Mesh> mesh, std::vector<ParameterPlacement> placements,
                      bool recomputing)
      : mesh_(std::move(mesh)), placements_(std::move(placements)), recomputing_(recomputing) {}

  int rank() const { return mesh_->tensor().rank(); }
  int size() const { return mesh_->tensor().size(); }
  /// How `parameter` is sharded; null if it is on other pipeline ranks.
  const Split* split_of(int parameter) const;
  /// Whether matmuls with `parameter` are likely to give the model's outputs, such as logits.
  bool is_head(int parameter) const { return heads_[parameter]; }
  void mark_head(int parameter) { heads_[parameter] = true; }
  ReplicaSync& replica_sync() { return replica_sync_; }
  ReplicaCheck& replicas() { return *replicas_; }

  /// Collective. All-reduce in forward, identity in backward.
  at::Tensor sum(const at::Tensor& term);
  /// Identity in forward, all-reduce in backward. For a replicated input of a sharded operator.
  at::Tensor share(const at::Tensor& whole);
  /// If `shared` is from the last `share` and its all-reduce can overlap with compute: the sequence
  /// number for nodes that are to run meanwhile.
  std::optional<uint64_t> during_all_reduce_of(const at::Tensor& shared) const;
  /// Collective. All-gather in forward, slice in backward. The result is contiguous.
  at::Tensor join(const at::Tensor& part, const Split& split);
  /// Slice in forward, all-gather in backward. The result may be a view.
  at::Tensor take(const at::Tensor& whole, const Split& split);

  /// A node that passes a gradient on to `input`, through `backward`.
  NodePtr node_before(const char* name, const at::Tensor& input,
                      std::function<at::Tensor(TensorParallelGroup&, const at::Tensor&)> backward);
  /// A node that passes this rank's shard of a replicated gradient on to `part`.
  NodePtr slicing_node(const char* name, const at::Tensor& part, const Split& split);

 private:
  using WeakNode = std::conditional_t<std::is_same_v<NodePtr, std::shared_ptr<Node>>,
                                      std::weak_ptr<Node>, c10::weak_intrusive_ptr<Node>>;

  /// The backward of `share`, in two nodes: one starts the all-reduce, and one waits for it.
  NodePtr overlapping_sum_node(const at::Tensor& whole);

  /// Held here because a group lives as long as any of its sharded activations or autograd nodes.
  std::array<InstalledLayer, 3> layers_ = install_tensor_parallel_layers();
  std::shared_ptr<Mesh> mesh_;
  std::vector<ParameterPlacement> placements_;
  bool recomputing_;
  std::vector<bool> heads_ = std::vector<bool>(placements_.size());
  std::shared_ptr<ReplicaCheck> replicas_ = std::make_shared<ReplicaCheck>(mesh_, Dims::kTensor);
  ReplicaSync replica_sync_{*replicas_};
  std::shared_ptr<PartitionedActivations> partitioned_ =
      std::make_shared<PartitionedActivations>(mesh_);
  /// The node of the last `share`. Queries, keys and values share an input, and so one all-reduce.
  std::optional<WeakNode> last_shared_;
};

/// A new tensor on the storage of `tensor` that shares its version counter, and has no history.
at::Tensor new_alias(const at::Tensor& tensor);
/// The same, or `tensor` itself if it has none.
at::Tensor without_history(const at::Tensor& tensor);

}  // namespace aliquot
