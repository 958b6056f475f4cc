#pragma once

#include "plan/rank_forecast.h"
#include "report/timeline.h"

namespace aliquot {

/// Forecasts a step for one Parallelism, under any ZeRO stage, offloading and activation policy.
class StepForecaster {
 public:
  explicit StepForecaster(Parallelism parallelism);
  StepForecaster(const StepForecaster&) = delete;
  StepForecaster& operator=(const StepForecaster&) = delete;

  /// A quick forecast, which leaves the pipeline's bubble out of the time.
  Forecast estimate(const Config& config) { return summarise(config, costs(config)); }
  /// A forecast that simulates the pipeline's schedule.
  Forecast forecast(const Config& config);
  bool fits(const Forecast& forecast) const;
  /// A timeline for each pipeline rank. A long step is drawn with fewer micro-batches.
  Timeline picture(const Config& config);

 private:
  using Costs = std::vector<RankForecaster::Cost>;

  Costs costs(const Config& config);
  Forecast summarise(const Config& config, const Costs& costs) const;
  /// Enough micro-batches to reach the steady state, which the others only prolong.
  int64_t simulated_micro_batches() const;
  ProgramTimes simulate(const Costs& costs);

  Parallelism parallelism_;
  std::vector<RankForecaster> ranks_;
  std::vector<Program> programs_;
};

}  // namespace aliquot
