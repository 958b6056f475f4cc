#pragma once

#include "aliquot/stats.h"
#include "checkpoint/saving.h"
#include "engine/arrange.h"
#include "engine/fit.h"
#include "engine/state.h"
#include "internals/tensors.h"
#include "memory/pooling.h"
#include "optim/averaging.h"
#include "optim/loss_scale.h"
#include "optim/norm.h"
#include "optim/server.h"
#include "params/binding.h"
#include "params/copy_edits.h"
#include "shard/copies.h"

namespace aliquot {

class Lender;
class SaveHistory;

inline constexpr const char* kLoad = "aliquot.load()";
inline constexpr const char* kStep = "optimizer.step()";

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

  /// Collective. `buffers` then hold the values of the data group's first rank. Under an
  /// asynchronous schedule, this and the next two involve only the ranks of this position.
  void step(const OptimizerSpec& optimizer, const NamedTensors& buffers);
  /// Before the first backward pass. `current` describes the optimizer as it then stands, for
  /// update_in_backward; without that option it is dropped.
  void follow_optimizer(std::function<OptimizerSpec()> current);
  /// After gradients were cleared: keeps the next ones apart from other ranks' earlier ones.
  void gradients_cleared();
  /// Collective. Multiplies the gradients made so far.
  void scale_gradients(double factor, const std::string& call);
  /// With a parameter server, in place of that: they are sums of this many terms.
  void count_terms(double terms) { terms_ = terms; }
  bool is_served() const { return server_ != nullptr; }

  /// Collective.
  double grad_norm();
  /// Collective. Undefined if no rank has a gradient for it.
  at::Tensor full_grad(const std::string& name);
  /// Collective. Whole CPU copies of `entries`, in which a tied parameter is still one tensor.
  std::vector<at::Tensor> full_state_dict(const NamedTensors& entries);

  /// Unless the mesh splits the model or there is a parameter server, these two need not be called
  /// by the other ranks, and `only` spares the memory of the parameters that it leaves out. Those
  /// that `share` merge their writes now.
  void open(const std::optional<std::vector<at::Tensor>>& only = std::nullopt);
  void close(bool share);
  /// Takes rank 0's buffers, if all ranks offer to.
  void offer_to_share_buffers(const NamedTensors& buffers);

  /// Moments have the parameter's shape. Writing is collective; so is reading, where the mesh
  /// splits the model or there is a parameter server.
  NativeOptimizer::State read_optimizer_state(const at::Tensor& parameter);
  void write_optimizer_state(const std::vector<at::Tensor>& parameters,
                             std::vector<NativeOptimizer::State> states);
  /// Whether a foreign optimizer updates it on this rank.
  bool owns(const at::Tensor& parameter) const;
  /// Tells the ledger how much state the foreign optimizers hold.
  void count_foreign_state(int64_t bytes);
  /// Collective. Between these two, a foreign optimizer's method other than its step sees its
  /// parameters as the step does. `lender().cancel()` may take the second's place.
  void lend(const OptimizerSpec& optimizer, const std::string& call);
  void take_back();
  /// Collective; see Lender::broadcast.
  at::Tensor broadcast_from_owner(const at::Tensor& parameter, const at::Tensor& bytes,
                                  const std::string& call);
  Lender& lender() const { return *lender_; }

  /// Collective. Gives the new checkpoint's folder. If it throws, training may go on.
  Path save(const Path& folder, const TrainingState& state, const SaveOptions& options);
  /// Collective. Returns once a background save is on the disk, or throws why it is not.
  void wait_for_save();
  /// Collective. Restores what the engine holds, and the buffers, and gives the rest. Of `state` it
  /// reads the entries and the optimizers' specs; with no optimizers it restores the model alone.
  std::optional<TrainingState> load(const Path& folder, const TrainingState& state,
                                    bool missing_ok);

  RankLayout layout() const;
  Stats stats();
  Binding& binding() const { return *binding_; }
  const std::shared_ptr<Mesh>& mesh() const { return mesh_; }
  const Options& options() const { return options_; }
  /// By parameter: all its names.
  const std::vector<std::vector<std::string>>& names() const { return names_; }
  /// Null if activations are left to autograd.
  Keeper* keeper() const { return keeper_.get(); }
  /// Made at the first call.
  Executor& executor();

 private:
  Shards& shards() const { return binding_->shards(); }
  int index_of(const at::Tensor& parameter) const;
  void give_weights_back();
  /// Of buffers that only a step between islands needs.
  int64_t step_bytes() const;
  /// The order in which the shards keep a parameter's elements.
  Shape order_of(int parameter) const { return memory_order(binding_->weights().form(parameter)); }
  /// The ranks that take a step together.
  Assembly steppers() const;
  /// Collective. Checks that the ranks agree on `facts`, and merges their edits.
  void meet(const Assembly& assembly, const std::string& call,
            const std::vector<std::string>& facts);
  void meet(const std::string& call, const std::vector<std::string>& facts) {
    meet(mesh_->job(), call, facts);
  }
  /// The same, and completes the sum of the gradients over the data group.
  void settle(const Assembly& assembly, const std::string& call,
              const std::vector<std::string>& facts = {});
  /// Collective, after a meeting. If a rank has given up its gradients for want of memory, all do,
  /// and the next step is skipped.
  void follow_out_of_memory(const Assembly& assembly, const std::string& call);
  /// Collective, straight after `settle`. Gives all copies of a parameter the same, total gradient.
  void combine_copies(const Assembly& assembly, const std::string& call);
  std::vector<ParameterGroup> groups_of(const OptimizerSpec& optimizer) const;
  void take_step(const OptimizerSpec& optimizer, const std::vector<ParameterGroup>& groups,
                 const NamedTensors& buffers);
  /// Throws if update_in_backward is between backward and the step, or the step has failed.
  void require_whole_step(const std::string& call) const;
  /// Collective. Whether that would throw on any rank.
  bool is_step_half_taken();
  /// Collective. Under update_in_backward, forgets a step that was begun, all gradients and all
  /// edits. If it throws, it has forgotten nothing.
  void abandon_step();
  /// Clips the gradients, or gives false if the step must be skipped. Where it can, it leaves both
  /// to the device, and `verdict_` is then set.
  bool admit_gradients(const Assembly& assembly, const OptimizerSpec& optimizer);
  bool judge_gradients(const Assembly& assembly, const OptimizerSpec& optimizer);
  bool may_judge_late(const OptimizerSpec& optimizer) const;
  /// Waits for what the device made of the last step, and records that.
  void hear_verdict();
  /// Counts a step, and says why if it was skipped.
  void record_step(const GradientNorm& norm, double clip_factor, bool speaking);
  void record_skip(const std::string& cause, const std::string& remedy, bool speaking);
  /// Throws, once, what that found to be past mending. For all ranks to call together.
  void raise_step_fault();
  void push_to_server(const std::vector<ParameterGroup>& groups, const std::string& call);
  /// Takes note of the updates that it has made.
  void follow_server();
  /// These two are for a meeting, with every rank's edits.
  void meet_at_server(const std::vector<RankEdits>& edits);
  void note_for_averaging(const std::vector<RankEdits>& edits);
  /// Both are collective where the islands step apart, and otherwise nothing. The second gives them
  /// all that a checkpoint has one copy of.
  void average_weights(const std::string& call);
  void average_state(const std::string& call);
  /// Collective. The ranks whose gradients are summed, once that sum is complete.
  Assembly sum_gradients(const std::string& call, const std::vector<std::string>& facts);
  void update(const Assembly& assembly, const std::vector<ParameterGroup>& groups,
              const OptimizerSpec& optimizer);
  std::vector<int> parameters_of(const OptimizerSpec& optimizer) const;
  void make_lender(const std::vector<OptimizerSpec>& optimizers);
  /// Collective, once the gradients are summed and clipped.
  void run_own_step(const Assembly& assembly, const OptimizerSpec& optimizer);
  /// Collective, after a meeting, if the mesh splits the model. A whole tensor of the parameter's
  /// shape. `own` gives the flat part that this rank's data group holds, and is not called on every
  /// rank.
  at::Tensor gather_whole(int parameter, const std::function<at::Tensor()>& own,
                          const std::string& call);
  at::Tensor whole_weights(int parameter, const std::string& call);
  at::Tensor own_gradient(int parameter);

  /// Parameters first, in their own order, those that `named` lacks included.
  std::vector<StateEntry> state_entries(const NamedTensors& named) const;
  /// Torch's, by their keys in a checkpoint.
  std::vector<std::pair<std::string, at::Generator>> generators() const;
  Manifest describe(const TrainingState& state, const std::vector<StateEntry>& entries) const;
  void agree_on_stepped(std::vector<StateEntry>& entries);
  Contents collect(const TrainingState& state, const std::vector<StateEntry>& entries);
  /// Collective. Adds the gradients that have been accumulated and not yet stepped.
  void collect_gradients(const TrainingState& state, const std::vector<StateEntry>& entries,
                         Contents& contents);
  /// Collective. Waits for `saving_`, and gives the reason if it failed.
  std::optional<std::string> end_saving(const std::string& call);
  void finish_saving(const std::string& call);
  /// Made at the first call.
  SaveHistory& save_history();

  struct Loading;
  void read_and_check(Loading& loading, const TrainingState& state);
  void read_optimizers(Loading& loading, const TrainingState& state);
  void apply(Loading& loading, bool resuming);
  void resume_progress(const Loading& loading);
  /// Collective. Replaces the optimizers' gradients with the checkpoint's, if it has any.
  void resume_gradients(Loading& loading, const TrainingState& state);

  Options options_;
  Arranged arranged_;
  std::shared_ptr<Mesh> mesh_;
  Footprint data_parallel_;
  std::string transport_;
  int moments_ = 0;
  int64_t optimizers_ = 0;
  std::shared_ptr<Binding> binding_;
  std::shared_ptr<void> tensor_parallel_;
  /// Null if the mesh is flat. It serves one of the next two.
  std::unique_ptr<Counterparts> counterparts_;
  std::unique_ptr<Copies> copies_;
  std::unique_ptr<Averaging> averaging_;
  /// The gradients' count of changes when their copies were last combined, or -1.
  int64_t combined_at_ = 0;
  /// While it is gathered, for each hollow parameter: a hash of what it was given.
  std::map<int, uint64_t> filled_;
  std::unordered_map<TensorId, int> indices_;
  std::map<std::string, int> by_name_;
  std::vector<std::vector<std::string>> names_;
  std::vector<bool> optimized_;
  /// A step has changed it, in this job or the one that it resumes.
  std::vector<bool> stepped_;
  std::vector<bool> kept_fp32_;
  std::shared_ptr<NativeOptimizer> native_;
  std::shared_ptr<Lender> lender_;
  std::shared_ptr<ParameterServer> server_;
  double terms_ = 1;
  /// Since the last meeting, so that the server may be updating at any time.
  bool pushed_ = false;
  Ledger::Entry foreign_state_;
  LossScale loss_scale_{false};
  Stats history_;
  int64_t skipped_in_a_row_ = 0;
  struct Verdict {
    std::shared_ptr<LateNorm> norm;
    std::vector<bool> stepped_before;
  };
  std::optional<Verdict> verdict_;
  /// What the ranks said at the last meeting: the first rank of each kind.
  struct Reports {
    std::optional<int> with_gradients;
    std::optional<int> with_bad_loss;
    std::optional<int> out_of_memory;
  } reports_;
  /// The rank whose lack of memory has cost the coming step its gradients.
  std::optional<int> skip_for_;
  /// Several optimizers that step on the same gradients share one norm, clip and skip.
  struct SharedVerdict {
    bool admitted = true;
    /// Each by its first parameter. Empty before the first step.
    std::set<TensorId> optimizers;
    /// The calls of `step` that have not counted as steps, as they shared another's.
    int64_t uses = 0;
  } shared_verdict_;
  std::optional<std::string> step_fault_;
  bool backs_up_after_step_ = false;
  bool all_have_kernels_ = false;
  bool warned_of_saturation_ = false;
  std::unique_ptr<Pooling> pooling_;
  std::shared_ptr<SaveHistory> save_history_;
  std::unique_ptr<Saving> saving_;
  bool foreign_ = false;
  /// The parameters' types and devices as they were given; empty if some had no memory.
  std::vector<at::TensorOptions> own_types_;
  std::shared_ptr<Keeper> keeper_;
  std::optional<Fit> fit_;
  std::shared_ptr<Executor> executor_;
};

}  // namespace aliquot
