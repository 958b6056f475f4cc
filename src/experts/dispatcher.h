#pragma once

#include "comm/axis.h"
#include "internals/nodes.h"

namespace aliquot {

/// The all-to-alls of one layer's tokens, as in Megatron's token dispatcher. Each has a node in
/// autograd's graph, and these form a chain that `finish` ties to the layer's results. So backward
/// runs all of them, in reverse, even on a rank that had nothing to send or to compute.
class TokenDispatcher {
 public:
  /// By sender and by receiver: how many elements go.
  using Counts = std::vector<std::vector<int64_t>>;

  static Counts reversed(const Counts& counts);

  /// `ranks` is null for a group of one. `after_experts` runs in backward, once the layer's experts
  /// have their gradients.
  TokenDispatcher(std::shared_ptr<const Axis> ranks, const std::string& layer, at::Device device,
                  std::function<void()> after_experts);

  /// Collective. `sent` has each rank's elements in turn. Gives those for this rank, flat, in the
  /// order of their senders. With `has_gradient`, which is the same on all ranks, so has that.
  at::Tensor all_to_all(const at::Tensor& sent, const Counts& counts, bool has_gradient);

  /// Gives aliases of `results`. `before_backward` runs when their gradients come.
  TensorList finish(const TensorList& results, std::function<void()> before_backward);

 private:
  std::shared_ptr<const Axis> ranks_;
  std::string call_;
  at::TensorOptions link_;
  std::function<void()> after_experts_;
  /// The end of the chain.
  Edge last_;
  bool is_needed_ = false;
};

}  // namespace aliquot
