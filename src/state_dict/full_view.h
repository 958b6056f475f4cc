#pragma once

#include "gradients/access.h"

namespace aliquot {

/// Shows the user unsharded weights, gradients and optimizer state, as plain PyTorch has them. For
/// the training thread.
class FullView {
 public:
  FullView(ShardedModel& model, ShardedOptimizer& optimizer, StepPolicy& policy,
           const std::vector<ParameterPlacement>& placements);

  /// Collective. Every parameter for which any rank has a gradient then has a `.grad`.
  double grad_norm();
  /// Collective. Gives every rank a `.grad` for the other pipeline stages' parameters, unless the
  /// policy hides the gradients.
  void show_gradients();
  /// See GradientAccess::before_gather. The model must have an optimizer.
  void before_gradients_are_gathered(std::function<void()> check) {
    gradients_->before_gather = std::move(check);
  }
  /// Collective. Undefined if no rank has a gradient for the parameter.
  at::Tensor full_grad(const std::string& name);
  /// Collective. CPU copies of `entries`, in which a tied parameter is still one tensor.
  std::vector<at::Tensor> full_state_dict(const NamedTensors& entries);
  /// Takes rank 0's buffers, if all ranks call it.
  void try_to_share_buffers(const NamedTensors& buffers);

  /// Begins `aliquot.gathered()`. It is collective if the mesh splits the model or the policy
  /// updates in the background; otherwise `only` spares the memory of the parameters it leaves out.
  void enter_gathered(const std::optional<std::vector<at::Tensor>>& only);
  /// Collective if `enter_gathered` was. The ranks that `share` merge their edits now.
  void leave_gathered(bool share);

  /// Moments have the parameter's shape. Collective if `enter_gathered` would be.
  FusedOptimizer::State read_optimizer_state(const at::Tensor& parameter);
  /// Collective.
  void write_optimizer_state(const std::vector<at::Tensor>& parameters,
                             std::vector<FusedOptimizer::State> states);

 private:
  /// Collective. Gives every rank a whole copy of each weight that is not local to it.
  void materialize_weights();
  bool needs_all_ranks() const {
    return model_.mesh()->splits_model() || policy_.updates_in_background();
  }

  ShardedModel& model_;
  ShardedOptimizer& optimizer_;
  StepPolicy& policy_;
  const std::vector<ParameterPlacement>& placements_;
  /// Null if the model has no optimizer.
  std::shared_ptr<GradientAccess> gradients_;
  InstalledLayer gradient_layer_;
};

}  // namespace aliquot
