#include "schedule/lower.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace aliquot {
namespace {

/// The stage that is sent the round's results. It may be beyond either end of the pipeline.
int addressee(const PassRound& turn) {
  if (turn.kind == Action::Kind::kForward) return turn.stage + 1;
  const bool makes_gradients =
      turn.kind == Action::Kind::kBackward || turn.kind == Action::Kind::kBackwardInput;
  return makes_gradients ? turn.stage - 1 : -1;
}

void append_turn(const PipelineShape& shape, const PassRound& turn,
                 std::vector<Program>& programs) {
  using enum Action::Kind;
  const bool forward = turn.kind == kForward;
  const int peer = addressee(turn);
  const int replicas = shape.replicas[shape.position_of(turn.stage)];
  for (int64_t batch = turn.first; batch < turn.first + replicas; ++batch) {
    Program& own = programs[shape.worker_of(turn.stage, batch)];
    const Action action{turn.kind, turn.stage, batch, turn.version};
    if (turn.kind == kUpdate || batch >= turn.end) {
      if (!action.is_joint()) return;
      own.push_back({turn.kind == kUpdate ? kUpdate : kSitOut, turn.stage, turn.end - 1});
      continue;
    }
    own.push_back(action);
    if (peer < 0 || peer == shape.stages()) continue;
    own.push_back({forward ? kSendActivations : kSendGradients, turn.stage, batch});
    programs[shape.worker_of(peer, batch)].push_back(
        {forward ? kReceiveActivations : kReceiveGradients, peer, batch});
  }
}

/// For each stage and direction, the first micro-batch that has yet to be sent to it.
class Arrivals {
 public:
  Arrivals(int stages, const Orders& orders)
      : stages_(stages), next_(2 * size_t(stages), std::numeric_limits<int64_t>::max()) {
    for (const std::vector<PassRound>& order : orders) {
      for (const PassRound& turn : order) {
        if (int64_t* next = fed_by(turn)) *next = std::min(*next, turn.first);
      }
    }
  }

  bool allow(const PassRound& turn) const { return turn.end <= next_[slot(turn.stage, turn)]; }

  void add(const PassRound& turn) {
    if (int64_t* next = fed_by(turn)) *next = turn.end;
  }

 private:
  static int slot(int stage, const PassRound& turn) {
    return 2 * stage + (turn.kind == Action::Kind::kForward ? 0 : 1);
  }

  int64_t* fed_by(const PassRound& turn) {
    const int peer = addressee(turn);
    return peer < 0 || peer == stages_ ? nullptr : &next_[slot(peer, turn)];
  }

  int stages_;
  std::vector<int64_t> next_;
};

}  // namespace

void lower(const PipelineShape& shape, const Orders& orders, std::vector<Program>& programs) {
  Arrivals arrivals(shape.stages(), orders);
  std::vector<size_t> done(orders.size());
  std::vector<const PassRound*> tick;
  tick.reserve(orders.size());
  for (;; tick.clear()) {
    bool finished = true;
    for (size_t pipeline_rank = 0; pipeline_rank < orders.size(); ++pipeline_rank) {
      if (done[pipeline_rank] == orders[pipeline_rank].size()) continue;
      finished = false;
      const PassRound& turn = orders[pipeline_rank][done[pipeline_rank]];
      if (!arrivals.allow(turn)) continue;
      tick.push_back(&turn);
      ++done[pipeline_rank];
    }
    if (finished) return;
    if (tick.empty()) fail("the stages of a schedule wait for each other");
    for (const PassRound* turn : tick) {
      append_turn(shape, *turn, programs);
      arrivals.add(*turn);
    }
  }
}

}  // namespace aliquot
