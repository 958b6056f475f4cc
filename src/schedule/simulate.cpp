#include "schedule/simulate.h"

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <tuple>

#include "base/transformed.h"

namespace aliquot {
namespace {

class TimedRun {
  using enum Action::Kind;

 public:
  TimedRun(const PipelineShape& shape, const std::vector<Program>& programs,
           const std::vector<PassTimes>& times)
      : shape_(shape), times_(times) {
    for (const Program& program : programs) workers_.push_back({program});
  }

  ProgramTimes run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (Worker& worker : workers_) {
        while (step(worker)) moved = true;
      }
    }
    const double makespan = std::ranges::max(workers_, {}, &Worker::clock).clock;
    return {makespan, transformed(workers_, [&](Worker& each) { return makespan - each.busy; }),
            transformed(workers_, &Worker::peak), transformed(workers_, &Worker::passes)};
  }

 private:
  struct Worker {
    std::span<const Action> left;
    double clock = 0;
    double busy = 0;
    int64_t in_flight = 0;
    int64_t peak = 0;
    std::vector<TimedPass> passes = {};
  };

  double duration(const Action& action) const {
    const PassTimes& times = times_[action.stage];
    if (action.kind == kForward) return times.forward;
    return (action.computes_di() ? times.backward_input : 0) +
           (action.computes_dw() ? times.backward_weight : 0);
  }

  /// When an action's input arrived, if that has been sent.
  std::optional<double> arrival(const Action& action) const {
    const bool forward = action.kind == kForward;
    if (!forward && !action.computes_di()) return 0;
    const int sender = action.stage + (forward ? -1 : 1);
    if (sender < 0 || sender == shape_.stages()) return 0;
    const auto sent =
        sent_.find({forward ? kSendActivations : kSendGradients, sender, action.micro_batch});
    return sent == sent_.end() ? std::nullopt : std::optional(sent->second);
  }

  bool step(Worker& worker) {
    if (worker.left.empty()) return false;
    const bool joint = worker.left.front().is_joint();
    const int rank = shape_.pipeline_rank_of(worker.left.front().stage);
    std::span<Worker> together(&worker, 1);
    if (joint)
      together = std::span(workers_).subspan(shape_.worker(rank, 0), shape_.replicas[rank]);
    double start = 0;
    double longest = 0;
    for (const Worker& each : together) {
      if (each.left.empty() || each.left.front().is_joint() != joint) return false;
      const std::optional<double> ready = arrival(each.left.front());
      if (!ready) return false;
      start = std::max({start, *ready, each.clock});
      longest = std::max(longest, duration(each.left.front()));
    }
    for (Worker& each : together) finish(each, each.left.front(), start + longest);
    return true;
  }

  void finish(Worker& worker, const Action& action, double time) {
    worker.left = worker.left.subspan(1);
    worker.clock = time;
    worker.busy += duration(action);
    if (duration(action) > 0) worker.passes.push_back({action, time - duration(action), time});
    if (action.kind == kForward) worker.peak = std::max(worker.peak, ++worker.in_flight);
    if (action.computes_dw()) --worker.in_flight;
    if (action.kind == kSendActivations || action.kind == kSendGradients) {
      sent_[{action.kind, action.stage, action.micro_batch}] = time;
    }
  }

  const PipelineShape& shape_;
  const std::vector<PassTimes>& times_;
  std::vector<Worker> workers_;
  std::map<std::tuple<Action::Kind, int, int64_t>, double> sent_;
};

}  // namespace

ProgramTimes time_programs(const PipelineShape& shape, const std::vector<Program>& programs,
                           const std::vector<PassTimes>& times) {
  return TimedRun(shape, programs, times).run();
}

}  // namespace aliquot
