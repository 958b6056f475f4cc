// A schedule is data: for each worker of one pipeline, the list of what it does.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace aliquot {

enum class Schedule : uint8_t {
  kGPipe,
  k1F1B,
  kInterleaved,
  kZeroBubble,
  kPipeDream,
  kPipeDream2BW,
};

/// The values of the `schedule` option, in the order of the enumerators.
std::vector<std::string> schedule_names();
/// Whether a schedule never flushes, and so trains on delayed weights.
bool is_asynchronous(Schedule schedule);

/// A worker is one data-parallel replica of a pipeline rank, numbered in the order of those ranks.
struct PipelineShape {
  /// By pipeline rank.
  std::vector<int> replicas = {1};
  /// How many virtual stages each pipeline rank runs. Stage s is at `s % pipeline_ranks()`.
  int chunks = 1;

  int pipeline_ranks() const { return static_cast<int>(replicas.size()); }
  int stages() const { return pipeline_ranks() * chunks; }
  int pipeline_rank_of(int stage) const { return stage % pipeline_ranks(); }
  /// A pipeline rank's replicas take the micro-batches round-robin.
  int replica_of(int stage, int64_t micro_batch) const {
    return static_cast<int>(micro_batch % replicas[pipeline_rank_of(stage)]);
  }

  int workers() const { return worker(pipeline_ranks(), 0); }
  int worker(int pipeline_rank, int replica) const;
  /// The worker that runs a micro-batch's passes at a stage.
  int worker_of(int stage, int64_t micro_batch) const {
    return worker(pipeline_rank_of(stage), replica_of(stage, micro_batch));
  }
};

/// Whether a schedule's pipeline ranks may have different numbers of replicas.
bool allows_uneven_replicas(Schedule schedule, int chunks);
/// Throws OptionError unless the schedule can run on that shape.
void check_shape(Schedule schedule, const PipelineShape& shape);

struct Action {
  enum class Kind : uint8_t {
    kForward,
    kBackward,
    /// A split backward pass: the inputs' gradients (dI), and later the weights' (dW).
    kBackwardInput,
    kBackwardWeight,
    /// Between `stage` and the next or the one before, for the pass of `micro_batch` at `stage`.
    kSendActivations,
    kReceiveActivations,
    kSendGradients,
    kReceiveGradients,
    /// In place of a kBackward or kBackwardWeight, for a replica with no micro-batch in that round.
    /// Replicas sum their gradients as they make them, so each of their rounds is joint.
    kSitOut,
    /// Of an asynchronous schedule: a joint step on the gradients that the pipeline rank has.
    kUpdate,
  };

  Kind kind = Kind::kForward;
  int stage = 0;
  /// Of kSitOut and kUpdate: the last of the round that it sits out or follows.
  int64_t micro_batch = 0;
  /// Of a forward pass: it uses the weights that this many of the pipeline rank's updates had made.
  int64_t version = 0;

  bool operator==(const Action&) const = default;
  bool computes_di() const { return kind == Kind::kBackward || kind == Kind::kBackwardInput; }
  bool computes_dw() const { return kind == Kind::kBackward || kind == Kind::kBackwardWeight; }
  /// Whether it is collective: the replicas of a pipeline rank each do a joint action at once.
  bool is_joint() const { return computes_dw() || kind == Kind::kSitOut || kind == Kind::kUpdate; }
};

/// What follows "forward" or "backward" in the name of a pass. It ends with the micro-batch.
std::string describe_pass(const Action& action);

/// One worker's actions. Each send directly follows the pass that makes what it sends. A receive
/// may come well before the pass that wants it, so that two workers reach their transfers in the
/// same order.
using Program = std::vector<Action>;

/// By worker: one step of a synchronous schedule. Any count will do, 0 too. A stage takes its
/// micro-batches in order, both ways. Zero-bubble does not split the first stage's backward passes,
/// as no one waits for their dI. With one stage all schedules are plain accumulation.
std::vector<Program> make_programs(Schedule schedule, const PipelineShape& shape,
                                   int64_t micro_batches);

/// By worker: the forward passes alone.
std::vector<Program> make_evaluation(const PipelineShape& shape, int64_t micro_batches);

/// By pipeline rank: the most stage passes whose activations a worker holds at once, however many
/// micro-batches there are. For GPipe, which has no such bound, it is for `micro_batches`.
std::vector<int64_t> passes_in_flight(Schedule schedule, const PipelineShape& shape,
                                      int64_t micro_batches);
/// By pipeline rank, for planning memory: `passes_in_flight` in passes through all of its stages.
std::vector<int64_t> whole_passes_in_flight(Schedule schedule, const PipelineShape& shape,
                                            int64_t micro_batches);

}  // namespace aliquot
