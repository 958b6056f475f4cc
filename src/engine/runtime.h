#pragma once

#include "engine/fit.h"
#include "engine/passes.h"
#include "engine/scope.h"
#include "state_dict/checkpointer.h"

namespace aliquot {

class Runtime;

/// Is given the runtime once the model is sharded, so that the caller can put its hooks in place,
/// and gives the example if there is a budget. If preparing then fails, the caller must let go of
/// the runtime, which frees the model of the engine's hooks.
using OnSharded = std::function<std::optional<ExampleSpec>(const std::shared_ptr<Runtime>&)>;

/// Collective. Gives a runtime that is ready to train. If it throws an OptionError, or the ranks
/// differ, a model that was built with its weights still has them.
///
/// A model that has changed is given with its `previous` runtime, whose state the new one takes
/// before `on_sharded`. If the budget is then refused, the new one stands, and keeps none.
std::shared_ptr<Runtime> prepare_runtime(const Job& job, const ModelSpec& spec,
                                         const Options& options, const OnSharded& on_sharded,
                                         Runtime* previous = nullptr);

/// Throws if this thread is inside another call into the engine or a backward pass, as a signal
/// handler or a hook may be. The state is then half changed, and the other ranks are elsewhere.
void refuse_nested_call(const std::string& call);

/// What `prepare_runtime` has decided and predicted.
struct Preparation {
  Arranged arranged;
  std::string transport;
  /// What plain data parallelism would hold.
  Footprint data_parallel;
  /// fp32 values of optimizer state for each weight.
  int moments = 0;
  /// Empty without a budget.
  std::optional<Fit> fit = std::nullopt;
};

/// One prepared model: what the Python package and the C++ interface both drive. It owns the parts
/// and forwards to them, and their headers have the contracts. For the training thread.
class Runtime {
 public:
  /// A pointer to a part, which keeps an EngineScope open until the end of the caller's expression.
  template <class Part>
  struct Scoped {
    Part& part;
    EngineScope scope = {};

    Part* operator->() const { return &part; }
    Part& operator*() const { return part; }
  };

  /// For `prepare_runtime`, as are `preparation` and `step_bytes`.
  Runtime(Config config, Preparation preparation, ShardedModel model,
          const std::vector<OptimizerSpec>& optimizers, bool all_have_kernels,
          const std::shared_ptr<Tier>& swap_tier);
  Preparation& preparation() { return preparation_; }
  StepBytes step_bytes() const;
  /// For a Handover.
  ShardedOptimizer& optimizer() { return optimizer_; }
  StepPolicy& policy() { return *policy_; }

  Scoped<FullView> view() { return {view_}; }
  Scoped<UnfusedOptimizer> unfused() { return {optimizer_.unfused}; }
  Scoped<Checkpointer> checkpointer() { return {checkpointer_}; }
  ShardedModel& model() { return model_; }
  Passes& passes() { return passes_; }

  /// See StepPolicy::step.
  void step(const OptimizerSpec& optimizer, const NamedTensors& buffers);
  /// Before the first backward pass. `current` describes the optimizer as it then stands.
  void follow_optimizer(std::function<OptimizerSpec()> current);
  /// Collective. Until `write_back` or `unfused()->cancel()`, a method of an unfused optimizer sees
  /// its parameters as its step does.
  void materialize(const OptimizerSpec& optimizer, const std::string& call);
  void write_back();
  /// UnfusedOptimizer::broadcast, of all of the storage of `tensor`.
  at::Tensor broadcast_from_owner(const at::Tensor& parameter, const at::Tensor& tensor,
                                  const std::string& call);
  /// A fused optimizer's counts, as FullView::read_optimizer_state would give them. Collective if
  /// that is.
  std::vector<FusedOptimizer::Progress> fused_progress(const std::vector<at::Tensor>& parameters);
  /// Collective. Those of `signals` that have reached any rank; see `poll_signals`.
  std::vector<int> agree_on_signals(const std::vector<int>& signals);

  /// Whether an unfused optimizer updates the parameter on this rank.
  bool owns(const at::Tensor& parameter) const {
    return optimizer_.unfused.owners().owns(model_.table().index_of(parameter));
  }
  /// Whether this rank has room for whole copies of the parameters, and as much again for the rest
  /// of a pass: in its budget, or else in what its device has free.
  bool can_hold(const std::vector<at::Tensor>& parameters);
  /// Residency::keep_gathered, if the whole model fits.
  bool keep_gathered(bool keep);
  RankLayout layout() const;
  /// Waits for the last step's norm.
  Stats stats();
  const Config& config() const { return config_; }

 private:
  std::vector<ParameterGroup> checked_groups(const OptimizerSpec& optimizer);

  const Config config_;
  /// Optimizers that are known to break no rule, which spares each step the whole table.
  std::vector<OptimizerTraits> compatible_;
  Preparation preparation_;
  ShardedModel model_;
  ShardedOptimizer optimizer_;
  std::unique_ptr<StepPolicy> policy_;
  Passes passes_;
  FullView view_;
  Checkpointer checkpointer_;
};

}  // namespace aliquot
