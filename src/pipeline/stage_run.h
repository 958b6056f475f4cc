#pragma once

#include <unordered_map>

#include "base/holding.h"
#include "comm/courier.h"
#include "internals/tensors.h"
#include "params/binding.h"
#include "pipeline/draws.h"
#include "pipeline/given_data.h"
#include "pipeline/loss_program.h"
#include "pipeline/marks.h"
#include "pipeline/roots.h"
#include "pipeline/stage_plan.h"
#include "pipeline/transcript.h"

namespace aliquot {

/// What one stage's forward pass leaves behind.
struct StageResult {
  Transcript transcript;
  /// Set by the last stage only.
  std::optional<Loss> loss;
  Edge loss_edge;
  /// Handles to the tensors that this stage exposes. Later stages can get them while these live.
  std::vector<std::shared_ptr<void>> offers;
  /// The size of the tensors for later stages, even in a dry run that does not expose them.
  int64_t offered_bytes = 0;
  std::map<int, Roots::Outlet> outlets;
  std::shared_ptr<Roots::Arrivals> arrivals;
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
  enum class Purpose : uint8_t {
    kWorking,
    kRehearsing,
    /// A dry run that exposes nothing, as later stages get their tensors from another.
    kRehearsingAgain,
  };

  struct Setting {
    Binding& binding;
    Courier& courier;
    Marks& marks;
    const StagePlan& plan;
    const Arrangement& arrangement;
    int stage = 0;
    /// By stage: the rank that runs it for this micro-batch.
    std::vector<int> ranks;
    /// Names the micro-batch in P2P keys.
    std::string key;
    /// The micro-batches' tensors, as far as they are known.
    std::span<const at::Tensor> data = {};
    Purpose purpose = Purpose::kWorking;
    /// Where to add digests of unstaged inputs; null in a dry run.
    GivenData* given = nullptr;
  };

  /// Runs the stage's forward pass. `operator_log` covers the earlier stages.
  static StageResult run(const Setting& setting, Transcript transcript, const LossProgram& program);

 private:
  enum class Phase : uint8_t { kPassingOver, kRunning, kEnded };

  StageRun(const Setting& setting, Transcript transcript, const LossProgram& program);

  void run(Call& call, const Next& next) override;
  void lend_weights();
  /// Replaces forwarded weights among the operands with this run's copies. True if there were any.
  bool use_loans(Call& call);
  /// The index of the parameter of this model that `tensor` lies in, or -1.
  int parameter_of(const at::Tensor& tensor) const;
  /// Whether stages are interleaved, so that a rank runs the program more than once a micro-batch.
  bool reruns() const { return setting_.plan.stages() > setting_.arrangement.grid.positions(); }
  bool is_in_batch(const at::Tensor& tensor) const;
  bool is_staged(const ProgramCall& called);
  void run_everywhere(Call& call, const Next& next, const ProgramCall& called);
  /// The record of the next operator to skip, or null once the earlier stages are over.
  const Utterance* next_utterance();
  uint64_t sign(const Call& call, const ProgramCall& called);
  /// Digests the unstaged operands, before an operator of stage `reader` runs or is skipped.
  void note_given(const ProgramCall& called, int reader);
  void pass_over(Call& call, const ProgramCall& called, const Utterance& utterance);
  bool ends_before(const ProgramCall& called);
  void run_own(Call& call, const Next& next, const ProgramCall& called);
  void fetch(const at::Tensor& tensor, const std::string& reader);
  Marks::Mark& claim(const at::Tensor& tensor, int stage);
  Marks::Mark& claim_written(const at::Tensor& tensor, int stage);
  void number_views(const Call& call);
  int owner_of(int root, StorageId storage);
  void end_stage();
  void finish(const Loss& loss);

  const Setting& setting_;
  const LossProgram& program_;
  const int64_t run_;
  const bool last_;
  StageResult result_;
  Phase phase_ = Phase::kPassingOver;
  /// The stage, and the index in its log, of the next operator to skip.
  size_t chapter_ = 0;
  size_t place_ = 0;
  Roots roots_;
  std::vector<StorageId> storages_;
  /// Storages that unstaged operators have made in this run, and so every stage has.
  std::unordered_map<StorageId, WeakStorage> common_;
  /// The storages in `common_` whose memory was not initialised.
  std::unordered_set<StorageId> uninitialised_;
  /// A digest, cached by tensor and version, as every layer may read the same mask or table.
  struct KnownDigest {
    WeakTensor tensor;
    int64_t version = 0;
    at::Tensor digest;
  };
  std::unordered_map<TensorId, KnownDigest> digests_;
  uint64_t operands_seen_ = 0;
  std::map<int, at::Tensor> loans_;
  Draws draws_;
  uint64_t region_ = 0;
  int anchor_uses_ = 0;
  int since_anchor_ = 0;
};

}  // namespace aliquot
