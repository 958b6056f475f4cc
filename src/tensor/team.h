// One model's tensor-parallel ranks, and the exchanges among them that autograd can see.
//
// Between operators a tensor is whole, with the same bits and the same complete gradient on every
// rank, or else each rank has a part. The four exchanges are each other's derivatives in pairs.
// Autograd runs nodes in the reverse of the order in which they were made, so all ranks make the
// exchanges of a backward pass in one order.
#pragma once

#include "base/holding.h"
#include "internals/nodes.h"
#include "tensor/in_step.h"
#include "tensor/replica_check.h"
#include "tensor/slices.h"

namespace aliquot {

std::array<InstalledLayer, 3> install_tensor_parallel_layers();

/// For the thread that is running the model.
class Team : public std::enable_shared_from_this<Team> {
 public:
  Team(const std::shared_ptr<Mesh>& mesh, std::vector<Holding> holdings, bool recomputing);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int rank() const { return mesh_->tensor().rank(); }
  int size() const { return mesh_->tensor().size(); }
  /// Null if the parameter is at other positions of a pipeline.
  const Split* split_of(int parameter) const;
  /// Whether the parameter's products are likely to be the model's results, such as logits.
  bool is_head(int parameter) const { return heads_[parameter]; }
  void mark_head(int parameter) { heads_[parameter] = true; }
  InStep& in_step() { return in_step_; }
  ReplicaCheck& replicas() { return *replicas_; }

  /// Collective. The sum of the ranks' terms.
  at::Tensor sum(const at::Tensor& term);
  /// For an operator that gives each rank a part: its gradient will be a term of a sum.
  at::Tensor share(const at::Tensor& whole);
  /// Collective. The whole, contiguous.
  at::Tensor join(const at::Tensor& part, const Split& split);
  /// This rank's part, which may be a view.
  at::Tensor take(const at::Tensor& whole, const Split& split);

  /// A node that passes a gradient on to `input`, through `backward`.
  NodePtr node_before(const char* name, const at::Tensor& input,
                      std::function<at::Tensor(Team&, const at::Tensor&)> backward);

 private:
  using WeakNode = std::conditional_t<std::is_same_v<NodePtr, std::shared_ptr<Node>>,
                                      std::weak_ptr<Node>, c10::weak_intrusive_ptr<Node>>;

  /// A team lasts as long as any of its sharded activations or nodes does, and so must these.
  std::array<InstalledLayer, 3> layers_ = install_tensor_parallel_layers();
  std::shared_ptr<Mesh> mesh_;
  std::vector<Holding> holdings_;
  std::vector<bool> heads_;
  bool recomputing_;
  std::shared_ptr<ReplicaCheck> replicas_;
  InStep in_step_;
  Slices slices_;
  /// Queries, keys and values have one input, and so need one sum in backward.
  std::optional<WeakNode> last_shared_;
};

/// Whether autograd would record an operator on it now.
bool is_recorded(const at::Tensor& tensor);
/// The same elements and version counter, with no history.
at::Tensor without_history(const at::Tensor& tensor);

}  // namespace aliquot
