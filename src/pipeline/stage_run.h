#pragma once

#include <map>
#include <set>

#include "aliquot/loss.h"
#include "base/placement.h"
#include "comm/p2p.h"
#include "internals/tensors.h"
#include "params/sharded_params.h"
#include "pipeline/base_tensors.h"
#include "pipeline/operator_log.h"
#include "pipeline/rng_handoff.h"
#include "pipeline/shared_state.h"
#include "pipeline/stage_plan.h"
#include "tiles/workspace.h"

namespace aliquot {

/// The user's program, for one micro-batch.
struct LossProgram {
  std::function<Loss()> run;
  /// Throws the exception, in the program's language, that unwinds `run` where a stage ends.
  std::function<void()> leave;
};

/// What one stage's forward pass leaves behind.
struct StageResult {
  OperatorLog operator_log;
  /// Set by the last stage only.
  std::optional<Loss> loss;
  Edge loss_edge;
  /// Handles to the tensors that this stage exposes. Later stages can get them while these live.
  std::vector<std::shared_ptr<void>> exposed;
  /// The size of the tensors for later stages, even in a dry run that does not expose them.
  int64_t exposed_bytes = 0;
  /// By number: the bytes of those in `Setting::to_push`.
  std::map<int, at::Tensor> to_push;
  /// The numbers of the tensors that this stage has read of the one before.
  std::set<int> fetched;
  std::map<int, BaseTensors::Outlet> outlets;
  std::shared_ptr<BaseTensors::Arrivals> arrivals;
  /// Set by a dry run: the tensors that later stages might send gradients for.
  std::vector<at::Tensor> outputs;
  /// The stage has a checkpointed function, which each backward pass through it runs again.
  bool checkpointed = false;
};

/// The layer for one run of the program in one stage: skips the earlier stages' operators, runs its
/// own, and unwinds the program where they end. See [Note: pipeline stages of an unedited program],
/// in program_call.h.
class StageRun final : private Layer {
 public:
  struct Setting {
    ShardedParams& params;
    P2P& p2p;
    StorageRecords& storage_records;
    const StagePlan& plan;
    const Arrangement& arrangement;
    /// No two runs on a rank have the same number.
    int64_t run = 0;
    int stage = 0;
    /// By stage: the rank that runs it for this micro-batch.
    std::vector<int> ranks;
    /// Names the micro-batch in P2P keys.
    std::string key;
    /// The micro-batches' tensors, as far as they are known.
    std::span<const at::Tensor> data = {};
    /// Where to add digests of unstaged inputs; null in a dry run.
    InputDigests* given = nullptr;
    /// False for a repeated dry run, as later stages get their tensors from another.
    bool exposes = true;
    /// The numbers of the tensors that the next stage is expected to read.
    std::set<int> to_push = {};
    /// By number: the bytes that the stage before has sent unasked. Null in a dry run.
    std::map<int, at::Tensor>* pushed = nullptr;
    /// Null if nothing is tiled.
    std::shared_ptr<tiles::Workspace> workspace = nullptr;
  };

  /// Runs the stage's forward pass. `operator_log` covers the earlier stages.
  static StageResult run(const Setting& setting, OperatorLog operator_log,
                         const LossProgram& program);

 private:
  enum class Phase : uint8_t { kSkipping, kRunning, kEnded };

  StageRun(const Setting& setting, OperatorLog operator_log, const LossProgram& program);

  void run(Call& call, const Next& next) override;
  void clone_forwarded_weights();
  /// Replaces forwarded weights among the operands with this run's copies. True if there were any.
  bool use_forwarded_weights(Call& call);
  /// The index of the parameter of this model that `tensor` lies in, or -1.
  int parameter_of(const at::Tensor& tensor) const;
  StorageRecord* record_of(const auto& storage) const {
    return setting_.storage_records.lookup(storage);
  }
  /// Null unless a staged operator of this run has made or written `storage`.
  StorageRecord* claimed(const auto& storage) const {
    StorageRecord* stored = record_of(storage);
    return stored != nullptr && stored->run == setting_.run ? stored : nullptr;
  }
  /// Whether stages are interleaved, so that a rank runs the program more than once a micro-batch.
  bool reruns() const {
    return setting_.plan.stages() > setting_.arrangement.grid.pipeline_ranks();
  }
  bool is_in_batch(const at::Tensor& tensor) const;
  bool is_staged(const ProgramCall& called);
  void run_everywhere(Call& call, const Next& next, const ProgramCall& called);
  /// The record of the next operator to skip, or null once the earlier stages are over.
  const OperatorRecord* next_record();
  uint64_t sign(const Call& call, const ProgramCall& called);
  /// Digests the unstaged operands, before an operator of stage `reader` runs or is skipped.
  void digest_inputs(const ProgramCall& called, int reader);
  void skip(Call& call, const ProgramCall& called, const OperatorRecord& record);
  bool ends_before(const ProgramCall& called);
  void run_own(Call& call, const Next& next, const ProgramCall& called);
  void fetch(const at::Tensor& tensor, const std::string& reader);
  /// Gives the bytes of a tensor that an earlier stage has made.
  at::Tensor receive(const StorageRecord& stored, int64_t size, const std::string& reader);
  StorageRecord& claim(const at::Tensor& tensor, int stage);
  StorageRecord& claim_written(const at::Tensor& tensor, int stage);
  void number_views(const Call& call);
  int owner_of(int base, const WeakStorage& storage);
  void end_stage();
  void finish(const Loss& loss);

  const Setting& setting_;
  const LossProgram& program_;
  const bool last_;
  StageResult result_;
  Phase phase_ = Phase::kSkipping;
  /// The stage, and the index in its log, of the next operator to skip.
  int log_stage_ = 0;
  size_t place_ = 0;
  BaseTensors bases_;
  /// The storages that this run has claimed, by number.
  std::vector<WeakStorage> storages_;
  /// Storages that unstaged operators have made in this run, and so every stage has. True for those
  /// whose memory was not initialised.
  StorageMap<bool> common_;
  /// Digests by tensor and version, as every layer may read the same mask or table.
  std::map<std::pair<WeakTensor, int64_t>, at::Tensor> digests_;
  uint64_t operands_seen_ = 0;
  std::map<int, at::Tensor> forwarded_;
  RngHandoff rng_;
  uint64_t region_ = 0;
  int anchor_uses_ = 0;
  int since_anchor_ = 0;
};

}  // namespace aliquot
