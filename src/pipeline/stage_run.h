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
  /// Of the last stage.
  std::optional<Loss> loss;
  Edge loss_edge;
  /// Of the others: the later stages can fetch its tensors while these live.
  std::vector<std::shared_ptr<void>> offers;
  /// Of those tensors, even in a rehearsal that does not offer them.
  int64_t offered_bytes = 0;
  std::map<int, Roots::Outlet> outlets;
  std::shared_ptr<Roots::Arrivals> arrivals;
  /// Of a rehearsal: the tensors that later stages might send gradients for.
  std::vector<at::Tensor> outputs;
  /// Each backward pass through it runs a checkpointed function again.
  bool checkpointed = false;
};

/// One run of the program for one stage: passes over the earlier stages' operators, runs its own,
/// and leaves the program where they end. A tensor is fetched, from the stage that made it, only if
/// an operator here reads it.
class StageRun final : private Layer {
 public:
  enum class Purpose : uint8_t {
    kWorking,
    kRehearsing,
    /// Later stages fetch from another run.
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
    /// Names the micro-batch to the courier.
    std::string key;
    /// The batches' tensors, as far as they are known.
    std::span<const at::Tensor> data = {};
    Purpose purpose = Purpose::kWorking;
    /// May be null.
    GivenData* given = nullptr;
  };

  /// `transcript` is that of the earlier stages.
  static StageResult run(const Setting& setting, Transcript transcript, const LossProgram& program);

 private:
  enum class Phase : uint8_t { kPassingOver, kRunning, kEnded };

  StageRun(const Setting& setting, Transcript transcript, const LossProgram& program);

  void run(Call& call, const Next& next) override;
  void lend_weights();
  /// Whether it has used any.
  bool use_loans(Call& call);
  /// Its number among this model's parameters, or -1.
  int parameter_of(const at::Tensor& tensor) const;
  bool reruns() const { return setting_.plan.stages() > setting_.arrangement.grid.positions(); }
  bool is_in_batch(const at::Tensor& tensor) const;
  bool is_staged(const ProgramCall& called);
  void run_everywhere(Call& call, const Next& next, const ProgramCall& called);
  /// Moves on to the next utterance, and gives null once the earlier stages are over.
  const Utterance* next_utterance();
  uint64_t sign(const Call& call, const ProgramCall& called);
  /// Before an operator of stage `reader` runs, or is passed over.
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
  /// The next utterance to pass over.
  size_t chapter_ = 0;
  size_t place_ = 0;
  Roots roots_;
  std::vector<StorageId> storages_;
  /// Storages that operators of all stages have made in this run.
  std::unordered_map<StorageId, WeakStorage> common_;
  /// Those of them whose memory was not initialised.
  std::unordered_set<StorageId> uninitialised_;
  /// A mask or a table is read by every layer. The key is the tensor, with the version it had.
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
