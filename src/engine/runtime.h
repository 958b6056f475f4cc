#pragma once

#include "aliquot/stats.h"
#include "checkpoint/saving.h"
#include "engine/fit.h"
#include "engine/state.h"
#include "graph/binding.h"
#include "optim/loss_scale.h"
#include "optim/native.h"

namespace aliquot {

/// The ranks that a model is prepared on.
struct Job {
  Group* group = nullptr;
  StorePtr store;
  /// Collective. Gives the back end for a model that is not on a CPU.
  std::function<BackendPtr()> device_backend;
};

/// One prepared model: what the Python package and the C++ interface both drive.
///
/// For the training thread. Members marked collective wait for all ranks, and throw on all of them.
class Runtime {
 public:
  /// Collective. If it throws an OptionError, or the ranks differ, the model is as it was.
  Runtime(const Job& job, const ModelSpec& model, Options options);

  /// Collective, straight after that if there is a budget. If it throws, the runtime is of no more
  /// use, and a model that was built with its weights has them back.
  void fit(const ExampleSpec& example);

  /// Collective. `buffers` then hold rank 0's values.
  void step(const OptimizerSpec& optimizer, const NamedTensors& buffers);
  /// After gradients were cleared: keeps the next ones apart from other ranks' earlier ones.
  void gradients_cleared();
  /// Collective. Multiplies the gradients made so far.
  void scale_gradients(double factor, const std::string& call);

  /// Collective.
  double grad_norm();
  /// Collective. Undefined if no rank has a gradient for it.
  at::Tensor full_grad(const std::string& name);
  /// Collective. Whole CPU copies of `entries`, in which a tied parameter is still one tensor.
  std::vector<at::Tensor> full_state_dict(const NamedTensors& entries);

  /// These two need not be called by the other ranks. Those that `share` merge their writes now.
  void open();
  void close(bool share);
  /// Takes rank 0's buffers, if all ranks offer to.
  void offer_to_share_buffers(const NamedTensors& buffers);

  /// Moments have the parameter's shape. Reading is not collective; writing is.
  NativeOptimizer::State read_optimizer_state(const at::Tensor& parameter);
  void write_optimizer_state(const std::vector<at::Tensor>& parameters,
                             std::vector<NativeOptimizer::State> states);
  /// Whether a foreign optimizer updates it on this rank.
  bool owns(const at::Tensor& parameter) const;
  /// Tells the ledger how much state the foreign optimizers hold.
  void count_foreign_state(int64_t bytes);

  /// Collective. Gives the new checkpoint's folder. If it throws, training may go on.
  Path save(const Path& folder, const TrainingState& state, const SaveOptions& options);
  /// Collective. Returns once a background save is on the disk, or throws why it is not.
  void wait_for_save();
  /// Collective. Restores what the engine holds, and the buffers, and gives the rest. Of `state` it
  /// reads the entries and the optimizers' specs; with no optimizers it restores the model alone.
  std::optional<TrainingState> load(const Path& folder, const TrainingState& state,
                                    bool missing_ok);

  RankLayout layout() const;
  Stats stats() const;
  Binding& binding() const { return *binding_; }

 private:
  Shards& shards() const { return binding_->shards(); }
  int index_of(const at::Tensor& parameter) const;
  void give_weights_back();
  /// Collective. Checks that the ranks agree on `facts`, and merges their edits.
  void meet(const std::string& call, const std::vector<std::string>& facts);
  /// The same, and completes the sum of the gradients.
  void settle(const std::string& call, const std::vector<std::string>& facts = {});
  bool admit_gradients();
  void update(const std::vector<ParameterGroup>& groups, const std::function<void()>& foreign_step);

  /// Parameters first, in their own order, those that `named` lacks included.
  std::vector<StateEntry> state_entries(const NamedTensors& named) const;
  /// Torch's, by their keys in a checkpoint.
  std::vector<std::pair<std::string, at::Generator>> generators() const;
  Manifest describe(const TrainingState& state, const std::vector<StateEntry>& entries) const;
  Contents collect(const TrainingState& state, const std::vector<StateEntry>& entries);
  void finish_saving(const std::string& call);

  struct Loading;
  void read_and_check(Loading& loading, const TrainingState& state);
  void read_optimizers(Loading& loading, const TrainingState& state);
  void apply(Loading& loading, bool resuming);
  void resume_progress(const Loading& loading);

  Options options_;
  std::string transport_;
  int moments_ = 0;
  std::shared_ptr<Binding> binding_;
  std::unordered_map<const c10::TensorImpl*, int> indices_;
  std::map<std::string, int> by_name_;
  std::vector<bool> optimized_;
  /// A step has changed it, in this job or the one that it resumes.
  std::vector<bool> stepped_;
  std::vector<bool> kept_fp32_;
  std::unique_ptr<NativeOptimizer> native_;
  Ledger::Entry foreign_state_;
  LossScale loss_scale_;
  Stats history_;
  int64_t skipped_in_a_row_ = 0;
  std::unique_ptr<Saving> saving_;
  bool foreign_ = false;
  /// As they were given; empty if some parameter had no memory.
  std::vector<at::ScalarType> own_types_;
  /// Null if activations are left to autograd.
  std::shared_ptr<Keeper> keeper_;
  std::optional<Fit> fit_;
};

}  // namespace aliquot
