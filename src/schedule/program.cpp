#include "schedule/program.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "base/sizes.h"
#include "schedule/lower.h"
#include "schedule/warm_up.h"

namespace aliquot {
namespace {

/// One pipeline rank's order under any synchronous schedule: forward passes run `held` ahead of the
/// ends of their backward passes. That is 1F1B, and GPipe if `held` is as long as the step. In
/// ZB-H1, dI follows its forward pass as it would in 1F1B, and only dW waits longer.
///
/// Interleaved stages go in Megatron's order, `pipeline_ranks` rounds through each chunk at a time.
/// A last group that is not full keeps the places of those it lacks: closing the gaps can deadlock.
std::vector<PassRound> order_passes(Schedule schedule, const PipelineShape& shape, int rank,
                                    Lead lead, int64_t micro_batches) {
  using enum Action::Kind;
  const int ranks = shape.pipeline_ranks();
  const int64_t held = passes_held(schedule, ranks, shape.chunks, rank, lead, micro_batches);
  const bool splits = schedule == Schedule::kZeroBubble && rank > 0;
  std::vector<PassRound> order;
  const auto add = [&](Action::Kind kind, int64_t step) {
    const int64_t first = (step / shape.stages() * ranks + step % ranks) * lead.replicas;
    if (step < 0 || first >= micro_batches) return;
    const auto nth = static_cast<int>(step % shape.stages() / ranks);
    const int chunk = kind == kForward ? nth : shape.chunks - 1 - nth;
    order.push_back(
        {kind, chunk * ranks + rank, first, std::min(first + lead.replicas, micro_batches)});
  };
  const int64_t rounds = (micro_batches + lead.replicas - 1) / lead.replicas;
  for (int64_t step = 0; step < round_up(rounds, ranks) * shape.chunks + held; ++step) {
    add(splits ? kBackwardWeight : kBackward, step - held);
    add(kForward, step);
    if (splits) add(kBackwardInput, step - lead.warm_up);
  }
  return order;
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
  check_shape(schedule, shape);
  const std::vector<Lead> leads = leads_of(shape);
  Orders orders(shape.pipeline_ranks());
  for (int rank = 0; rank < shape.pipeline_ranks(); ++rank)
    orders[rank] = order_passes(schedule, shape, rank, leads[rank], micro_batches);
  return lower(shape, orders);
}

std::vector<Program> make_evaluation(const PipelineShape& shape, int64_t micro_batches) {
  Orders orders(shape.pipeline_ranks());
  // A group keeps every worker busy until the first comes round to its next chunk.
  for (const Range group : split({0, micro_batches}, shape.workers())) {
    for (int stage = 0; stage < shape.stages(); ++stage) {
      std::vector<PassRound>& order = orders[shape.pipeline_rank_of(stage)];
      for (int64_t batch = group.begin; batch < group.end; ++batch)
        order.push_back({Action::Kind::kForward, stage, batch, batch + 1});
    }
  }
  return lower(shape, orders);
}

std::vector<int64_t> passes_in_flight(Schedule schedule, const PipelineShape& shape,
                                      int64_t micro_batches) {
  check_shape(schedule, shape);
  const std::vector<Lead> leads = leads_of(shape);
  const int ranks = shape.pipeline_ranks();
  std::vector<int64_t> passes(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    passes[rank] = passes_held(schedule, ranks, shape.chunks, rank, leads[rank], micro_batches);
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
