// Stretches of the engine's time, as a recording, torch's profiler and `stats` see them.
#pragma once

#include <atomic>
#include <memory>

#include "base/clock.h"
#include "report/timeline.h"

namespace aliquot {

class Recorder;

/// A scope that is an interval of the recording, and "aliquot::<name>" in torch's profiler, where
/// either is on. In the recording, `detail` follows the name.
class Phase {
 public:
  Phase(Lane lane, Activity activity, const char* name, std::string detail = {});
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase();

 private:
  std::shared_ptr<Recorder> recorder_;
  Interval interval_;
  std::shared_ptr<void> profiled_;
};

/// The time of all phases of one name.
struct PhaseTotal {
  const char* name = nullptr;
  Activity activity = Activity::kWait;
  Lane lane = Lane::kEngine;
  std::atomic<double> seconds = 0;
};

/// A phase that adds to a total.
class Stopwatch {
 public:
  explicit Stopwatch(PhaseTotal& total)
      : total_(total), phase_(total.lane, total.activity, total.name) {}
  ~Stopwatch() { total_.seconds += seconds_since(start_); }

 private:
  PhaseTotal& total_;
  Phase phase_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace aliquot
