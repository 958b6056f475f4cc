#include "schedule/program.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "schedule/lower.h"
#include "schedule/warm_up.h"

namespace aliquot {
namespace {

/// One pipeline rank's order, as it is written. Rounds with no micro-batch are left out.
struct OrderWriter {
  int64_t rounds() const { return (micro_batches + replicas - 1) / replicas; }

  void add(Action::Kind kind, int64_t round, int64_t chunk = 0) {
    if (round < 0 || round >= rounds()) return;
    order.push_back({kind, static_cast<int>(chunk) * pipeline_ranks + pipeline_rank,
                     round * replicas, std::min((round + 1) * replicas, micro_batches)});
  }

  int pipeline_ranks;
  int pipeline_rank;
  int replicas;
  int64_t micro_batches;
  std::vector<PassRound>& order;
};

void write_accumulation(OrderWriter& order, int chunks) {
  for (int64_t round = 0; round < order.rounds(); ++round) {
    for (int chunk = 0; chunk < chunks; ++chunk) order.add(Action::Kind::kForward, round, chunk);
    for (int chunk = chunks; chunk-- > 0;) order.add(Action::Kind::kBackward, round, chunk);
  }
}

/// GPipe is 1F1B with a warm-up as long as the step.
void write_alternation(OrderWriter& order, int64_t held) {
  for (int64_t round = 0; round < order.rounds() + held; ++round) {
    order.add(Action::Kind::kBackward, round - held);
    order.add(Action::Kind::kForward, round);
  }
}

/// ZB-H1: 1F1B with each dW put off for as long as the memory allows.
void write_zero_bubble(OrderWriter& order, int64_t warm_up, int64_t held) {
  for (int64_t round = 0; round < order.rounds() + held; ++round) {
    order.add(Action::Kind::kBackwardWeight, round - held);
    order.add(Action::Kind::kForward, round);
    order.add(Action::Kind::kBackwardInput, round - warm_up);
  }
}

/// Megatron's order takes `pipeline_ranks` rounds through each chunk at a time. A last group that
/// is not full keeps the places of those it lacks, as closing the gaps can deadlock.
void write_interleaving(OrderWriter& order, int pipeline_ranks, int chunks, int64_t held) {
  const int group = pipeline_ranks * chunks;
  const auto round = [&](int64_t step) {
    return step / group * pipeline_ranks + step % pipeline_ranks;
  };
  const auto chunk = [&](int64_t step) { return step % group / pipeline_ranks; };
  const int64_t steps = (order.rounds() + pipeline_ranks - 1) / pipeline_ranks * group;
  for (int64_t step = 0; step < steps + held; ++step) {
    if (step >= held) {
      order.add(Action::Kind::kBackward, round(step - held), chunks - 1 - chunk(step - held));
    }
    order.add(Action::Kind::kForward, round(step), chunk(step));
  }
}

}  // namespace

std::vector<std::string> schedule_names() {
  return {"gpipe", "1f1b", "interleaved", "zero-bubble", "pipedream", "pipedream-2bw"};
}

bool is_asynchronous(Schedule schedule) {
  return schedule == Schedule::kPipeDream || schedule == Schedule::kPipeDream2BW;
}

int PipelineShape::worker(int pipeline_rank, int replica) const {
  return std::accumulate(replicas.begin(), replicas.begin() + pipeline_rank, replica);
}

int PipelineShape::worker_of(int stage, int64_t micro_batch) const {
  return worker(position_of(stage), replica_of(stage, micro_batch));
}

bool allows_uneven_replicas(Schedule schedule, int chunks) {
  return chunks == 1 && schedule != Schedule::kPipeDream2BW;
}

void check_shape(Schedule schedule, const PipelineShape& shape) {
  const std::string name = schedule_names()[static_cast<size_t>(schedule)];
  if (shape.replicas.empty() || std::ranges::min(shape.replicas) < 1 || shape.chunks < 1) {
    fail<OptionError>("a pipeline needs at least one stage, and a rank for each");
  }
  if (shape.chunks > 1 && schedule != Schedule::kInterleaved) {
    fail<OptionError>("schedule='", name, "' runs one stage on a rank, not ", shape.chunks,
                      "; use schedule='interleaved'");
  }
  if (!allows_uneven_replicas(schedule, shape.chunks) &&
      std::ranges::adjacent_find(shape.replicas, std::not_equal_to()) != shape.replicas.end()) {
    fail<OptionError>("schedule='", name, "' needs as many replicas of one stage as of another; ",
                      "make them equal, or use schedule='",
                      is_asynchronous(schedule) ? "pipedream" : "1f1b", "'");
  }
}

std::vector<Program> make_programs(Schedule schedule, const PipelineShape& shape,
                                   int64_t micro_batches) {
  if (is_asynchronous(schedule))
    fail("an asynchronous schedule has no steps; use an AsyncSchedule");
  const std::vector<int64_t> held = passes_in_flight(schedule, shape, micro_batches);
  const std::vector<int64_t> warm_up = warm_ups(shape);
  Orders orders(shape.pipeline_ranks());
  for (int pipeline_rank = 0; pipeline_rank < shape.pipeline_ranks(); ++pipeline_rank) {
    OrderWriter order{shape.pipeline_ranks(), pipeline_rank, shape.replicas[pipeline_rank],
                      micro_batches, orders[pipeline_rank]};
    if (shape.pipeline_ranks() == 1) {
      write_accumulation(order, shape.chunks);
    } else if (shape.chunks > 1) {
      write_interleaving(order, shape.pipeline_ranks(), shape.chunks, held[pipeline_rank]);
    } else if (schedule == Schedule::kZeroBubble && pipeline_rank > 0) {
      write_zero_bubble(order, warm_up[pipeline_rank], held[pipeline_rank]);
    } else {
      write_alternation(order, held[pipeline_rank]);
    }
  }
  std::vector<Program> programs(shape.workers());
  lower(shape, orders, programs);
  return programs;
}

std::vector<Program> make_evaluation(const PipelineShape& shape, int64_t micro_batches) {
  // Enough to keep every worker busy until the first comes round to its next chunk.
  const int group = shape.workers();
  Orders orders(shape.pipeline_ranks());
  for (int64_t first = 0; first < micro_batches; first += group) {
    for (int stage = 0; stage < shape.stages(); ++stage) {
      for (int64_t batch = first; batch < std::min(first + group, micro_batches); ++batch) {
        orders[shape.position_of(stage)].push_back(
            {Action::Kind::kForward, stage, batch, batch + 1});
      }
    }
  }
  std::vector<Program> programs(shape.workers());
  lower(shape, orders, programs);
  return programs;
}

std::vector<int64_t> passes_in_flight(Schedule schedule, const PipelineShape& shape,
                                      int64_t micro_batches) {
  check_shape(schedule, shape);
  const std::vector<int64_t> warm_up = warm_ups(shape);
  std::vector<int64_t> passes(shape.pipeline_ranks());
  for (int pipeline_rank = 0; pipeline_rank < shape.pipeline_ranks(); ++pipeline_rank) {
    passes[pipeline_rank] =
        passes_held(schedule, shape.pipeline_ranks(), shape.chunks, pipeline_rank,
                    {shape.replicas[pipeline_rank], warm_up[pipeline_rank]}, micro_batches);
  }
  return passes;
}

std::vector<int64_t> whole_passes_in_flight(Schedule schedule, const PipelineShape& shape,
                                            int64_t micro_batches) {
  std::vector<int64_t> passes = passes_in_flight(schedule, shape, micro_batches);
  for (int pipeline_rank = 0; pipeline_rank < shape.pipeline_ranks(); ++pipeline_rank) {
    // A pass between its dI and dW also holds the gradients of its matmuls' outputs.
    const bool split = schedule == Schedule::kZeroBubble && pipeline_rank > 0;
    int64_t& count = passes[pipeline_rank];
    count = ((split ? 2 * count - 1 : count) + shape.chunks - 1) / shape.chunks;
  }
  return passes;
}

std::string describe_pass(const Action& action) {
  const char* half = action.kind == Action::Kind::kBackwardInput    ? " for the inputs"
                     : action.kind == Action::Kind::kBackwardWeight ? " for the weights"
                                                                    : "";
  return concat(half, " of stage ", action.stage, ", micro-batch ", action.micro_batch);
}

}  // namespace aliquot
