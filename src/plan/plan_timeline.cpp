// Lays a forecast out in time.
#include "base/error.h"
#include "plan/step_forecast.h"
#include "tiles/workspace.h"

namespace aliquot {
namespace {

/// The most intervals of layers, and samples of memory, that are drawn for one rank.
constexpr int64_t kMostDetails = 2000;

/// Writes one pipeline rank's timeline, from its passes in order.
class TimelineWriter {
 public:
  TimelineWriter(const Parallelism& parallelism, const RankForecaster::Cost& cost, size_t passes)
      : parallelism_(parallelism),
        cost_(cost),
        details_(std::max<int64_t>(1, kMostDetails / std::max<int64_t>(1, passes))) {}

  void add_pass(const TimedPass& timed) {
    using enum Action::Kind;
    const Action& action = timed.action;
    const bool backward = action.kind != kForward;
    const Activity activity = backward ? Activity::kBackward : Activity::kForward;
    add_idle(timed.begin);
    if (parallelism_.shape.stages() > 1 || parallelism_.micro_batches > 1) {
      add(Lane::kPasses, activity, timed.begin, timed.end,
          (backward ? "backward" : "forward") + describe_pass(action));
    }
    const RankForecaster::Pass& pass =
        *std::ranges::find(cost_.passes, action.stage, &RankForecaster::Pass::stage);
    const size_t way = backward ? 1 : 0;
    double begin = timed.begin;
    double end = timed.end;
    if (action.kind != kBackwardInput) {
      end -= pass.waiting.at(way);
      add(Lane::kEngine, Activity::kWait, end, timed.end, "wait");
      add(Lane::kTransfers, Activity::kTransfer,
          std::max(timed.begin, timed.end - pass.moving.at(way)), timed.end, "transfers");
    }
    if (action.computes_di()) {
      const bool swaps = cost_.outcome->swapped > 0;
      add(Lane::kEngine, swaps ? Activity::kWait : Activity::kRecompute, begin,
          begin + pass.recomputing, swaps ? "offload" : "recompute");
      begin += pass.recomputing;
    }
    in_flight_ -= action.computes_dw() ? 1 : 0;
    if (action.kind == kBackwardWeight) {
      add(Lane::kLayers, activity, begin, end, "the weights' gradients");
      sample(end, others(in_flight_ + 1));
    } else {
      add_operators(action.stage, backward, begin, end,
                    others(in_flight_ - (action.kind == kBackwardInput ? 1 : 0)));
    }
    in_flight_ += backward ? 0 : 1;
    sample(now_ = timed.end, others(in_flight_));
  }

  /// The step closes from `makespan` on.
  RankTimeline finish(double makespan) {
    add_idle(makespan);
    const double updating = makespan + cost_.closing_seconds;
    add(Lane::kEngine, Activity::kWait, makespan, updating, "wait");
    add(Lane::kTransfers, Activity::kTransfer, makespan, updating, "transfers");
    add(Lane::kEngine, Activity::kUpdate, updating, updating + cost_.update_seconds, "update");
    sample(updating + cost_.update_seconds, 0);
    // The forecast's peak also counts the swaps in flight.
    timeline_.peak.bytes[Kind::kActivations] = cost_.peak.by_kind.at("activations");
    timeline_.peak_cause = cost_.peak.cause;
    return std::move(timeline_);
  }

 private:
  int64_t others(int64_t stage_passes) const {
    return stage_passes / parallelism_.shape.chunks * cost_.outcome->carried;
  }

  int64_t in_tiles(int call, bool backward) const {
    const TiledPass* pass = parallelism_.tiles;
    if (pass == nullptr) return 0;
    return tiles::Workspace::kReservedTiles * pass->tile_bytes +
           std::min(cost_.cached_tiles, pass->stored_at.at(backward ? 1 : 0)[call]);
  }

  void add(Lane lane, Activity activity, double begin, double end, std::string name) {
    if (end > begin) timeline_.intervals.push_back({lane, activity, begin, end, std::move(name)});
  }

  void add_idle(double until) {
    if (until - now_ <= 1e-9 * until) return;
    add(Lane::kEngine, Activity::kWait, now_, until, "wait");
    sample(until, others(in_flight_));
  }

  void sample(double time, int64_t activations) {
    MemorySample taken{time, cost_.lasting};
    taken.bytes[Kind::kActivations] = std::min(activations, cost_.peak.by_kind.at("activations"));
    if (taken.bytes.total() > timeline_.peak.bytes.total()) timeline_.peak = taken;
    timeline_.memory.push_back(taken);
  }

  /// In a long step, neighbouring layers are drawn as one, under the name of the first.
  void add_operators(int stage, bool backward, double begin, double end, int64_t held) {
    const RankPass& pass = *cost_.pass;
    const Range calls = parallelism_.stages[stage].calls;
    const auto first = std::ranges::lower_bound(pass.calls, calls.begin) - pass.calls.begin();
    const auto op_at = [&](int64_t step) {
      return first + (backward ? calls.size() - 1 - step : step);
    };
    const auto seconds_of = [&](int64_t op) {
      return 1e-12 + (backward ? pass.backward_seconds[op] : pass.trace.operators[op].seconds);
    };
    const auto layer_at = [&](int64_t step) -> const std::string& {
      return parallelism_.model.layers[pass.calls[op_at(step)]];
    };
    double total = 0;
    for (int64_t step = 0; step < calls.size(); ++step) total += seconds_of(op_at(step));
    double time = begin;
    double opened = begin;
    int64_t opening_step = 0;
    int64_t most = 0;
    for (int64_t step = 0; step < calls.size(); ++step) {
      const int64_t op = op_at(step);
      time = std::min(end, time + (end - begin) * seconds_of(op) / total);
      most = std::max(most, (backward ? cost_.outcome->backward : cost_.outcome->forward)[op] +
                                in_tiles(pass.calls[op], backward));
      const bool brief = time - opened < (end - begin) / static_cast<double>(details_);
      if (step + 1 < calls.size() && (brief || layer_at(step + 1) == layer_at(step))) continue;
      add(Lane::kLayers, backward ? Activity::kBackward : Activity::kForward,
          std::exchange(opened, time), time, layer_at(std::exchange(opening_step, step + 1)));
      sample(time, held + std::exchange(most, 0));
    }
  }

  const Parallelism& parallelism_;
  const RankForecaster::Cost& cost_;
  /// How many intervals one pass may be drawn in.
  const int64_t details_;
  RankTimeline timeline_;
  double now_ = 0;
  int64_t in_flight_ = 0;
};

}  // namespace

Timeline StepForecaster::picture(const Config& config) {
  const Costs all = costs(config);
  const ProgramTimes times = simulate(all);
  Timeline timeline{"A plan for Aliquot"};
  timeline.text = "The pictures are a simulation of the first layout, on one rank of each stage";
  if (simulated_micro_batches() < parallelism_.micro_batches) {
    timeline.text += concat(", with ", simulated_micro_batches(), " of its ",
                            parallelism_.micro_batches, " micro-batches");
  }
  timeline.text += ".";
  for (size_t rank = 0; rank < all.size(); ++rank) {
    TimelineWriter writer(parallelism_, all[rank], times.passes[rank].size());
    for (const TimedPass& pass : times.passes[rank]) writer.add_pass(pass);
    timeline.ranks.push_back(writer.finish(times.makespan));
    timeline.ranks.back().rank = ranks_[rank].rank();
  }
  return timeline;
}

}  // namespace aliquot
