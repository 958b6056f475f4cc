#pragma once

#include "plan/position.h"
#include "report/timeline.h"

namespace aliquot {

/// Forecasts a step for one division of the model, under any stage, offloading and activations.
class StepForecaster {
 public:
  explicit StepForecaster(Division division);
  StepForecaster(const StepForecaster&) = delete;
  StepForecaster& operator=(const StepForecaster&) = delete;

  /// Quick: it leaves the bubble out of the time.
  Forecast estimate(const Options& options);
  /// With the schedule simulated.
  Forecast forecast(const Options& options);
  /// Of one rank at each position. A long step is drawn with fewer micro-batches.
  Timeline picture(const Options& options);
  /// Of the rank that has the most.
  int64_t state_bytes(int stage) const;

 private:
  using Costs = std::vector<Position::Cost>;

  Costs costs(const Options& options);
  Forecast summarise(const Options& options, const Costs& costs) const;
  /// Enough micro-batches to reach the steady state, which the others only prolong.
  int64_t simulated_micro_batches() const;
  ProgramTimes simulate(const Costs& costs);

  Division division_;
  std::vector<Position> positions_;
  std::vector<Program> programs_;
};

/// One rank's part of `picture`. `passes` are its own, and the step closes from `makespan` on.
RankTimeline plan_timeline(const Division& division, const Position::Cost& cost,
                           const std::vector<TimedPass>& passes, double makespan);

}  // namespace aliquot
