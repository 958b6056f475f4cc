#include "report/recorder.h"

#include <atomic>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/process_wide.h"

namespace aliquot {
namespace {

constexpr int kMostSamples = 4000;
/// Operators of one layer that are further apart than this are not one interval.
constexpr double kLongestPause = 1e-3;

struct CurrentRecorder : ProcessState {
  std::atomic<bool> any = false;
  std::shared_ptr<Recorder> recorder;
};

}  // namespace

std::shared_ptr<Recorder> Recorder::start(Subject subject) {
  auto& current = process_wide<CurrentRecorder>();
  const std::lock_guard lock(current.mutex);
  if (current.recorder) fail("a run is being recorded already; end that aliquot.record() first");
  current.recorder = std::make_shared<Recorder>(std::move(subject));
  current.recorder->sample(0, "the time between passes");
  current.any = true;
  return current.recorder;
}

std::shared_ptr<Recorder> Recorder::current() {
  auto& current = process_wide<CurrentRecorder>();
  if (!current.any) return nullptr;
  const std::lock_guard lock(current.mutex);
  return current.recorder;
}

std::shared_ptr<void> Recorder::hold(const void* model, const char* buffer, int parameter) {
  const std::shared_ptr<Recorder> recorder = current();
  if (!recorder) return nullptr;
  const std::lock_guard lock(recorder->mutex_);
  std::vector<Residence>& residences = recorder->timeline_.residences;
  if (recorder->subject_.model != model || residences.size() >= recorder->subject_.most_events)
    return nullptr;
  residences.push_back({buffer, recorder->subject_.layers[parameter], recorder->now(), HUGE_VAL});
  return {nullptr, [recorder, index = residences.size() - 1](void*) {
            const std::lock_guard ending(recorder->mutex_);
            if (recorder->finished_) return;
            // Once the buffer has gone, its bytes would be taken for activations.
            recorder->sample(recorder->timeline_.residences[index].end = recorder->now(),
                             recorder->last_cause_);
          }};
}

void Recorder::sample(double time, std::string_view cause) {
  const MemorySample taken{time, subject_.take_peak()};
  std::vector<MemorySample>& memory = timeline_.memory;
  if (memory.size() >= kMostEvents) memory = thinned(memory, kMostSamples);
  memory.push_back(taken);
  if (taken.bytes.total() <= timeline_.peak.bytes.total()) return;
  timeline_.peak = taken;
  timeline_.peak_cause = cause;
}

void Recorder::add_phase(Lane lane, Activity activity, double begin, std::string name) {
  const std::lock_guard lock(mutex_);
  if (finished_) return;
  const double end = now();
  // Another thread's phase says nothing of what the model is doing.
  if (lane != Lane::kTransfers) {
    if (activity == Activity::kUpdate) last_cause_ = "the update";
    sample(end, last_cause_.empty() ? name : last_cause_);
  }
  const int thread =
      threads_.try_emplace(std::this_thread::get_id(), std::ssize(threads_)).first->second;
  if (timeline_.intervals.size() < subject_.most_events)
    timeline_.intervals.push_back({lane, activity, begin, end, std::move(name), thread});
}

void Recorder::add_operator(double begin, const std::string& layer, bool backward) {
  const std::lock_guard lock(mutex_);
  if (finished_) return;
  const double end = now();
  std::vector<Interval>& intervals = timeline_.intervals;
  const Activity activity = backward ? Activity::kBackward : Activity::kForward;
  Interval* last = last_layer_ ? &intervals[*last_layer_] : nullptr;
  if (last != nullptr && last->activity == activity && last->name == layer &&
      begin - last->end < kLongestPause) {
    last->end = end;
  } else {
    last_cause_ = describe_moment(layer, backward);
    if (intervals.size() < subject_.most_events) {
      begin = last != nullptr ? std::max(begin, last->end) : begin;
      last_layer_ = intervals.size();
      intervals.push_back({Lane::kLayers, activity, begin, end, layer});
    }
  }
  sample(end, last_cause_);
}

bool Recorder::is_full() const {
  const std::lock_guard lock(mutex_);
  return std::max(timeline_.intervals.size(), timeline_.residences.size()) >= subject_.most_events;
}

RankTimeline Recorder::finish() {
  {
    auto& current = process_wide<CurrentRecorder>();
    const std::lock_guard lock(current.mutex);
    if (current.recorder.get() == this) current.recorder = nullptr;
    current.any = current.recorder != nullptr;
  }
  const std::lock_guard lock(mutex_);
  if (std::exchange(finished_, true)) return {};
  const double end = now();
  sample(end, "the time between passes");
  subject_ = {};
  for (Residence& residence : timeline_.residences) residence.end = std::min(residence.end, end);
  timeline_.memory = thinned(timeline_.memory, kMostSamples);
  return std::move(timeline_);
}

}  // namespace aliquot
