#pragma once

#include <set>

#include "activations/manager.h"
#include "comm/mesh.h"
#include "experts/parallel.h"
#include "pipeline/batch_norm.h"
#include "pipeline/split_backward.h"
#include "pipeline/stage_run.h"
#include "pipeline/stash.h"
#include "schedule/async_schedule.h"
#include "tensor/replica_check.h"

namespace aliquot {

/// The micro-batches of one train_step or eval_step, and callbacks into the caller's language.
struct StepInput {
  size_t count = 0;
  std::function<Loss(size_t)> loss_of = nullptr;
  /// Throws the exception that unwinds `loss_of` where a stage ends.
  std::function<void()> leave = nullptr;
  /// The micro-batches' tensors, as far as they are known: a pipeline's ranks must have equal ones.
  std::vector<at::Tensor> data = {};
  /// The model's persistent buffers at the time of the call.
  std::function<NamedTensors()> buffers = nullptr;
  /// For an asynchronous schedule: one optimizer step on this pipeline rank's gradients. `count` is
  /// the number of loss terms that this rank contributed to them.
  std::function<void(double count)> update = nullptr;
  /// Whether a parameter that has had gradient hooks still has any, as far as is known.
  std::function<bool(const at::Tensor&)> is_hooked = [](const at::Tensor&) { return true; };
  /// If set, running out of memory ends only this rank's passes, and the handler calls this.
  std::function<void()> on_out_of_memory = nullptr;
};

/// The losses that the last stage has summed in one call.
struct LossTotals {
  double loss = 0;
  double count = 0;
  int64_t means = 0;
  int64_t sums = 0;
  /// What the losses were divided by before backward.
  double divisor = 0;
};

/// Throws unless `loss` has one element.
void check_loss(const at::Tensor& loss);

/// Runs this rank's program of a pipeline schedule. Plain gradient accumulation is the program of
/// one stage. See [Note: pipeline stages of an unedited program], in program_call.h.
///
/// `train`, `evaluate`, `drain` and `dry_run` are collective. With several stages, an error on one
/// rank ends the job, as the others are waiting for what it will not send.
class Executor {
 public:
  struct Setting {
    ShardedParams& params;
    Mesh& mesh;
    const Arrangement& arrangement;
    const StagePlan& plan;
    Schedule schedule;
    bool vertical_sync = false;
    /// Null unless activations are recomputed or offloaded.
    ActivationManager* manager = nullptr;
    /// Null without tensor parallelism.
    ReplicaCheck* replica_check = nullptr;
    /// Null without expert parallelism.
    ExpertParallel* experts = nullptr;
  };

  explicit Executor(const Setting& setting);

  const Setting& setting() const { return setting_; }

  /// `train` and `evaluate` give this rank's part of the totals. Errors name them `call`.
  LossTotals train(const StepInput& input, const std::string& call);
  LossTotals evaluate(const StepInput& input, const std::string& call);

  /// Whether an asynchronous schedule has passes in flight.
  bool is_streaming() const { return async_ && async_->fed() > 0; }
  /// Finishes the micro-batches in flight. Only `input.buffers` and `input.update` are used.
  void drain(const StepInput& input, const std::string& call);

  /// The forward passes of this rank's stages on an example; may be repeated. Gives a loss that
  /// stands for the later stages. `end_dry_run` must follow a sync point.
  at::Tensor dry_run(const LossProgram& program, const NamedTensors& buffers);
  void end_dry_run() {
    in_flight_.clear();
    dry_run_logs_.clear();
  }
  /// The most micro-batches that this rank has in flight at once, for each of its stages.
  int64_t passes_in_flight(int64_t micro_batches) const;
  /// From now on dI runs the whole backward pass, and keeps nothing for dW.
  void stop_splitting_backward() { may_split_backward_ = false; }
  /// The peak size of this rank's stashed weights.
  int64_t stash_bytes() const;
  /// After a dry run, the memory that it does not show: what the other micro-batches in flight
  /// expose to later stages, and the gradients that a quicker stage may have sent for all of them.
  int64_t bytes_between_stages(int64_t micro_batches) const;
  /// Ends the job if there are other stages, which would wait for this one.
  void abandon_stages(const std::string& cause) const;

 private:
  /// The header of a P2P message to the next stage.
  struct ActivationHeader {
    OperatorLog operator_log;
    /// The numbers of the message's tensors; see `learn_pushes`.
    std::vector<int> pushed = {};

    auto fields() { return std::tie(operator_log, pushed); }
  };
  /// The header of a P2P message of gradients. The message to the previous stage is always sent,
  /// and announces those that skip a stage.
  struct GradientHeader {
    /// The number of terms in the micro-batch's loss.
    double count = 0;
    /// Pairs of stages, from and to, between which gradients skip a stage.
    std::vector<std::array<int, 2>> shortcuts = {};
    std::vector<int> bases = {};
    /// For each of those: how context-parallel ranks share the gradient, of which a part is sent.
    std::vector<Split> splits = {};

    auto fields() { return std::tie(count, shortcuts, bases, splits); }
  };

  /// One micro-batch in one stage, from forward until backward has ended.
  struct InFlightPass {
    StageResult result;
    std::shared_ptr<Stash> stash = nullptr;
    /// The last stage will say when the exposed tensors can be freed.
    bool awaits_release = false;
    std::shared_ptr<ActivationManager> suspended = nullptr;
    /// Set between dI and dW, along with the seeds of dW.
    bool split_backward = false;
    Seeds rest = {};
    /// For the message to the previous stage.
    GradientHeader header = {};
  };
  using PassKey = std::pair<int64_t, int>;

  /// The state of one `train`, `evaluate` or `drain`.
  struct CallState {
    const StepInput& input;
    const std::string& call;
    /// The index, in the programs, of the call's first micro-batch.
    int64_t first = 0;
    bool training = true;
    uint64_t seed = 0;
    std::shared_ptr<WholeBatchStatistics> statistics = nullptr;
    LossTotals totals = {};
    at::Tensor total = {};
    InputDigests given = {};
    /// Set if the checks that would wait for the accelerator are put off to `close`: the digests of
    /// the micro-batches' tensors there.
    std::optional<DigestSum> batch = std::nullopt;
    /// By stage: the numbers of its tensors that the next has read on this rank.
    std::map<int, std::set<int>> fetched = {};
  };

  /// Starts a call, and gives the most micro-batches that any pipeline has.
  int64_t open(CallState& state);
  /// Empty, or why a hook on a weight that several stages use cannot be given its gradient.
  std::string tied_hook_refusal(const CallState& state) const;
  /// Ends a call that had forward passes: reads the loss, broadcasts written buffers, and compares
  /// the ranks' inputs.
  void close(CallState& state);
  /// The one wait of a call for the accelerator, which brings the loss and all digests.
  void read_results(CallState& state) const;
  void run(const std::vector<Program>& programs, CallState& state);
  void perform(const Action& action, std::span<const Action> later, CallState& state);
  void forward(const Action& action, CallState& state);
  void count_loss(InFlightPass& pass, CallState& state);
  void backward(const Action& action, CallState& state);
  Seeds seed_from_loss(InFlightPass& pass, CallState& state);
  Seeds receive_gradients(const Action& action, InFlightPass& pass);
  void send_gradients(const Action& action, InFlightPass& pass);
  void agree_on_divisor(double own_count, CallState& state);
  void require_gradients_kept();
  void update(std::span<const Action> later, CallState& state);
  std::shared_ptr<Stash> stash_of(int64_t version);
  /// Frees exposed tensors that are done with, waiting until at most `most` micro-batches have any.
  void release(size_t most);

  bool is_last(int stage) const { return stage + 1 == shape_.stages(); }
  int rank_of(int stage, int64_t micro_batch) const;
  std::string key_of(int64_t micro_batch, const std::string& what, int stage) const;
  StageRun::Setting setting_for(int stage, int64_t micro_batch);
  /// Null if nothing is tiled.
  std::shared_ptr<tiles::Workspace> workspace() const;
  /// For a kReceiveActivations or a kReceiveGradients.
  void start_receive(const Action& action);
  void send_activations(const Action& action, StageResult& result);
  /// Gives the log of the stages before `stage`, which is not the first, and fills in `pushed`.
  OperatorLog receive_activations(int stage, int64_t micro_batch, const std::string& what,
                                  std::map<int, at::Tensor>& pushed);
  /// Collective. A stage gets the tensors that it reads as it comes to them, which on accelerators
  /// is through host memory. So those that it read of the stage before are pushed in the next call.
  void learn_pushes(const CallState& state);

  Setting setting_;
  PipelineShape shape_;
  Grid::Place place_;
  StorageRecords storage_records_;
  int64_t runs_ = 0;
  bool may_split_backward_ = true;
  std::map<PassKey, InFlightPass> in_flight_;
  /// Exposed tensors of passes that an error cut short. A stage that had yet to hear of the error,
  /// and found one gone, would report that in its place.
  std::vector<std::shared_ptr<void>> still_exposed_;
  std::map<int, OperatorLog> dry_run_logs_;
  /// By stage: the bytes that its dry run exposed to later stages.
  std::map<int, int64_t> exposed_bytes_;
  /// By whether the call trains, and by stage: the numbers of the tensors to push.
  std::map<std::pair<bool, int>, std::set<int>> pushes_;
  /// Tells one call's P2P messages from another's. An asynchronous schedule's calls share one.
  int64_t round_ = 0;

  std::optional<AsyncSchedule> async_;
  /// Micro-batch indices to skip, as this rank's pipeline was given fewer than the others.
  std::set<int64_t> missing_;
  std::map<int64_t, std::shared_ptr<Stash>> stashes_;
  int64_t version_ = 0;
  double terms_since_update_ = 0;
  int64_t changes_when_left_ = 0;
};

}  // namespace aliquot
