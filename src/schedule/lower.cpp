#include "schedule/lower.h"

#include <algorithm>
#include <limits>
#include <span>

#include "base/error.h"

namespace aliquot {
namespace {

/// The stage that is sent the round's results. It may be beyond either end of the pipeline.
int addressee(const PassRound& round) {
  if (round.kind == Action::Kind::kForward) return round.stage + 1;
  return Action{round.kind}.computes_di() ? round.stage - 1 : -1;
}

void append_round(const PipelineShape& shape, const PassRound& round,
                  std::vector<Program>& programs) {
  using enum Action::Kind;
  const bool forward = round.kind == kForward;
  const int peer = addressee(round);
  const int replicas = shape.replicas[shape.pipeline_rank_of(round.stage)];
  for (int64_t batch = round.first; batch < round.first + replicas; ++batch) {
    Program& own = programs[shape.worker_of(round.stage, batch)];
    const Action action{round.kind, round.stage, batch, round.version};
    if (round.kind == kUpdate || batch >= round.end) {
      if (!action.is_joint()) return;
      own.push_back({round.kind == kUpdate ? kUpdate : kSitOut, round.stage, round.end - 1});
      continue;
    }
    own.push_back(action);
    if (peer < 0 || peer == shape.stages()) continue;
    own.push_back({forward ? kSendActivations : kSendGradients, round.stage, batch});
    programs[shape.worker_of(peer, batch)].push_back(
        {forward ? kReceiveActivations : kReceiveGradients, peer, batch});
  }
}

}  // namespace

std::vector<Program> lower(const PipelineShape& shape, const Orders& orders,
                           std::vector<Program> programs) {
  programs.resize(shape.workers());
  // By stage and direction: the first micro-batch that has yet to be sent to it.
  std::vector<int64_t> unsent(2 * size_t(shape.stages()), std::numeric_limits<int64_t>::max());
  const auto unsent_to = [&](int stage, const PassRound& round) -> int64_t* {
    if (stage < 0 || stage == shape.stages()) return nullptr;
    return &unsent[2 * stage + (round.kind == Action::Kind::kForward ? 0 : 1)];
  };
  for (const std::vector<PassRound>& order : orders) {
    for (const PassRound& round : order) {
      if (int64_t* next = unsent_to(addressee(round), round)) *next = std::min(*next, round.first);
    }
  }
  std::vector<std::span<const PassRound>> left(orders.begin(), orders.end());
  while (!std::ranges::all_of(left, std::ranges::empty)) {
    std::vector<const PassRound*> tick;
    for (std::span<const PassRound>& order : left) {
      if (order.empty() || order[0].end > *unsent_to(order[0].stage, order[0])) continue;
      tick.push_back(&order.front());
      order = order.subspan(1);
    }
    if (tick.empty()) fail("the stages of a schedule wait for each other");
    for (const PassRound* round : tick) {
      append_round(shape, *round, programs);
      if (int64_t* next = unsent_to(addressee(*round), *round)) *next = round->end;
    }
  }
  return programs;
}

}  // namespace aliquot
