#include "schedule/simulate.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "base/transformed.h"

namespace aliquot {
namespace {

class TimedRun {
  using enum Action::Kind;

 public:
  TimedRun(const PipelineShape& shape, const std::vector<Program>& programs,
           const std::vector<PassTimes>& times)
      : shape_(shape), programs_(programs), times_(times), workers_(programs.size()) {}

  ProgramTimes run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int worker = 0; worker < shape_.workers(); ++worker) {
        while (step(worker)) moved = true;
      }
    }
    const double makespan = std::ranges::max(workers_, {}, &Worker::clock).clock;
    return {makespan, transformed(workers_, [&](Worker& each) { return makespan - each.busy; }),
            transformed(workers_, &Worker::peak), transformed(workers_, &Worker::passes)};
  }

 private:
  struct Worker {
    size_t next = 0;
    double clock = 0;
    double busy = 0;
    int64_t in_flight = 0;
    int64_t peak = 0;
    std::vector<TimedPass> passes;
  };

  const Action* head(int worker) const {
    const size_t next = workers_[worker].next;
    return next < programs_[worker].size() ? &programs_[worker][next] : nullptr;
  }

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

  bool step(int worker) {
    const Action* action = head(worker);
    if (action == nullptr) return false;
    const bool joint = action->is_joint();
    const int pipeline_rank = shape_.pipeline_rank_of(action->stage);
    const int first = joint ? shape_.worker(pipeline_rank, 0) : worker;
    const int end = joint ? shape_.worker(pipeline_rank + 1, 0) : worker + 1;
    double start = 0;
    double longest = 0;
    for (int each = first; each < end; ++each) {
      if (head(each) == nullptr || head(each)->is_joint() != joint) return false;
      const std::optional<double> ready = arrival(*head(each));
      if (!ready) return false;
      start = std::max({start, *ready, workers_[each].clock});
      longest = std::max(longest, duration(*head(each)));
    }
    for (int each = first; each < end; ++each) finish(workers_[each], *head(each), start + longest);
    return true;
  }

  void finish(Worker& worker, const Action& action, double time) {
    ++worker.next;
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
  const std::vector<Program>& programs_;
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
