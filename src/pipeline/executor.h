#pragma once

#include <set>

#include "activations/keeper.h"
#include "comm/mesh.h"
#include "pipeline/batch_norm.h"
#include "pipeline/halves.h"
#include "pipeline/stage_run.h"
#include "pipeline/stash.h"
#include "schedule/stream.h"

namespace aliquot {

/// The micro-batches of one call.
struct Work {
  size_t count = 0;
  std::function<Loss(size_t)> loss_of = nullptr;
  /// Throws what leaves `loss_of` early, in its language.
  std::function<void()> leave = nullptr;
  /// The tensors in them, as far as they are known: a pipeline's ranks must have the same.
  std::vector<at::Tensor> data = {};
  /// The model's saved buffers, as they are when it is called.
  std::function<NamedTensors()> buffers = nullptr;
  /// For an asynchronous schedule: one step on the gradients that this rank's position has made.
  /// `count` is how many terms this rank's part of them has.
  std::function<void(double count)> update = nullptr;
  /// Asked of a parameter that has had gradient hooks: whether it still has, as far as is known.
  std::function<bool(const at::Tensor&)> is_hooked = [](const at::Tensor&) { return true; };
  /// If it is set, running out of memory ends only this rank's passes. It is called in the handler.
  std::function<void()> on_out_of_memory = nullptr;
};

/// What the last stage has seen.
struct Tally {
  double loss = 0;
  double count = 0;
  int64_t means = 0;
  int64_t sums = 0;
  /// Backward ran on the losses over this.
  double divisor = 0;
};

/// Throws unless it is one number.
void check_loss(const at::Tensor& loss);

/// Runs this rank's program of a schedule. Accumulating gradients is the program of one stage.
///
/// All members are collective. With several stages, an error on one rank ends the job, as the
/// others are waiting for what it will not send.
class Executor {
 public:
  struct Setting {
    Binding& binding;
    Mesh& mesh;
    const Arrangement& arrangement;
    const StagePlan& plan;
    Schedule schedule;
    bool vertical_sync = false;
    /// May be null.
    Keeper* keeper = nullptr;
  };

  explicit Executor(const Setting& setting);

  const Setting& setting() const { return setting_; }

  /// Each gives this rank's part of the tally. `call` is the user's.
  Tally train(const Work& work, const std::string& call);
  Tally evaluate(const Work& work, const std::string& call);

  /// Whether an asynchronous schedule has passes in flight.
  bool is_streaming() const { return stream_ && stream_->fed() > 0; }
  /// Finishes them. It needs only the work's `buffers` and `update`.
  void drain(const Work& work, const std::string& call);

  /// The forward passes of this rank's stages, which may be run again. Gives a loss that stands for
  /// what the later stages would make of them. `end_rehearsal` follows a meeting.
  at::Tensor rehearse(const LossProgram& program, const NamedTensors& buffers);
  void end_rehearsal() {
    flights_.clear();
    rehearsed_.clear();
  }
  /// The most passes of each of its stages that this rank holds at once.
  int64_t passes_in_flight(int64_t micro_batches) const;
  /// The first half of a backward pass then does all of it, and keeps nothing for the second.
  void stop_halving() { may_halve_ = false; }
  /// The most that it holds of earlier versions of the weights.
  int64_t stash_bytes() const;
  /// After a rehearsal, which shows neither: what its other passes in flight keep for later stages,
  /// and the gradients that a quicker stage may have sent for all of them.
  int64_t bytes_between_stages(int64_t micro_batches) const;
  /// Ends the job if there are other stages, which would wait for this one.
  void abandon_stages(const std::string& cause) const;

 private:
  /// One stage's pass, from forward until backward has ended.
  struct Flight {
    StageResult result;
    std::shared_ptr<Stash> stash = nullptr;
    /// The last stage will say when it has no more use for the offers.
    bool awaits_release = false;
    std::shared_ptr<Keeper> suspended = nullptr;
    /// Between the halves of backward.
    bool halved = false;
    Seeds rest = {};
    /// The terms of its loss, and the stages that have sent gradients past their neighbour, with
    /// the stages that those are for.
    double count = 0;
    std::vector<int> shortcuts = {};
  };
  using FlightKey = std::pair<int64_t, int>;

  /// One call's state.
  struct Turn {
    const Work& work;
    const std::string& call;
    /// The number of its first micro-batch in the programs.
    int64_t first = 0;
    bool training = true;
    uint64_t seed = 0;
    Layer* statistics = nullptr;
    Tally tally = {};
    at::Tensor total = {};
    GivenData given = {};
  };

  /// Gives the most micro-batches that any pipeline has.
  int64_t open(Turn& turn);
  /// Empty, or why a hook on a weight that several stages use cannot be given its gradient.
  std::string tied_hook_refusal(const Work& work) const;
  /// After the programs of a call that has forward passes.
  void close(Turn& turn);
  void run(const std::vector<Program>& programs, Turn& turn);
  void perform(const Action& action, std::span<const Action> later, Turn& turn);
  void forward(const Action& action, Turn& turn);
  void count_loss(Flight& flight, Turn& turn);
  void backward(const Action& action, Turn& turn);
  Seeds seed_from_loss(Flight& flight, Turn& turn);
  Seeds receive_gradients(const Action& action, Flight& flight);
  void send_gradients(const Action& action, Flight& flight);
  void agree_on_divisor(double own_count, Turn& turn);
  void end_joint_turn();
  void require_gradients_kept();
  void update(std::span<const Action> later, Turn& turn);
  std::shared_ptr<Stash> stash_of(int64_t version);
  /// Lets go of what later stages no longer need, waiting until at most `most` passes are held.
  void release(size_t most);

  bool is_last(int stage) const { return stage + 1 == shape_.stages(); }
  int rank_of(int stage, int64_t micro_batch) const;
  std::string key_of(int64_t micro_batch, const std::string& what = {}, int stage = 0) const;
  StageRun::Setting setting_for(int stage, int64_t micro_batch);

  Setting setting_;
  PipelineShape shape_;
  Grid::Place place_;
  Marks marks_;
  bool may_halve_ = true;
  std::map<FlightKey, Flight> flights_;
  /// Those of passes that an error cut short. A stage that had yet to hear of the error, and found
  /// one gone, would report that in its place.
  std::vector<std::shared_ptr<void>> standing_offers_;
  std::map<int, Transcript> rehearsed_;
  /// By stage, in the rehearsal.
  std::map<int, int64_t> offered_bytes_;
  /// Tells one call's parcels from another's; a stream's calls share one.
  int64_t round_ = 0;

  std::optional<Stream> stream_;
  /// Where this rank's pipeline has had fewer than the others, the numbers that stand for nothing.
  std::set<int64_t> missing_;
  std::map<int64_t, std::shared_ptr<Stash>> stashes_;
  int64_t version_ = 0;
  double terms_since_update_ = 0;
  int64_t changes_when_left_ = 0;
};

}  // namespace aliquot
