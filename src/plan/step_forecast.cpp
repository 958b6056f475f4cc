#include "plan/step_forecast.h"

#include "base/error.h"

namespace aliquot {
namespace {

/// Of one micro-batch at the slowest position.
double pace_of(const std::vector<Position::Cost>& costs) {
  double slowest = 0;
  for (const Position::Cost& cost : costs) {
    double seconds = 0;
    for (const Position::Pass& pass : cost.passes)
      seconds += pass.seconds.forward + pass.seconds.backward_input + pass.seconds.backward_weight;
    slowest = std::max(slowest, seconds);
  }
  return slowest;
}

}  // namespace

StepForecaster::StepForecaster(Division division) : division_(std::move(division)) {
  positions_.reserve(division_.shape.positions());
  for (int position = 0; position < division_.shape.positions(); ++position)
    positions_.emplace_back(division_, position);
}

int64_t StepForecaster::state_bytes(int stage) const {
  int64_t most = 0;
  for (const Position& position : positions_) most = std::max(most, position.state_bytes(stage));
  return most;
}

StepForecaster::Costs StepForecaster::costs(const Options& options) {
  Costs all;
  all.reserve(positions_.size());
  for (Position& position : positions_) all.push_back(position.cost(options));
  return all;
}

Forecast StepForecaster::summarise(const Options& options, const Costs& costs) const {
  Forecast forecast{options, {}, division_.arrangement.grid.data, division_.micro_batches};
  Load load;
  double closing = 0;
  double updating = 0;
  for (const Position::Cost& cost : costs) {
    if (cost.peak.bytes > forecast.peak.bytes) forecast.peak = cost.peak;
    forecast.host_bytes = std::max(forecast.host_bytes, cost.host_bytes);
    forecast.disk_bytes = std::max(forecast.disk_bytes, cost.disk_bytes);
    load += cost.load * (1.0 / static_cast<double>(costs.size()));
    closing = std::max(closing, cost.closing_seconds);
    updating = std::max(updating, cost.update_seconds);
  }
  const auto whole = [](double bytes) { return std::llround(std::min(bytes, 9e18)); };
  forecast.traffic = {{"within_host", whole(load.within_host)},
                      {"between_hosts", whole(load.between_hosts)},
                      {"host", whole(load.host)},
                      {"disk", whole(load.disk)}};
  forecast.seconds =
      static_cast<double>(division_.micro_batches) * pace_of(costs) + closing + updating;

  const Hardware& hardware = division_.hardware;
  const Cluster& cluster = hardware.cluster;
  forecast.fits =
      forecast.peak.bytes + hardware.overhead_bytes() + division_.sketch.lasting_bytes <=
          cluster.device_memory &&
      forecast.host_bytes <= cluster.host_memory / hardware.sharing() &&
      (cluster.disk_space == 0 || forecast.disk_bytes <= cluster.disk_space / hardware.sharing());
  return forecast;
}

Forecast StepForecaster::estimate(const Options& options) {
  return summarise(options, costs(options));
}

int64_t StepForecaster::simulated_micro_batches() const {
  const int64_t positions = division_.shape.positions();
  // An interleaved schedule takes them in groups of `positions`.
  const int64_t enough = round_up(std::max<int64_t>(2 * positions, 16), positions);
  return std::min(division_.micro_batches, enough + division_.micro_batches % positions);
}

ProgramTimes StepForecaster::simulate(const Costs& costs) {
  if (programs_.empty())
    programs_ = make_programs(division_.schedule, division_.shape, simulated_micro_batches());
  std::vector<PassTimes> times(division_.stages.size());
  for (const Position::Cost& cost : costs) {
    for (const Position::Pass& pass : cost.passes) times[pass.stage] = pass.seconds;
  }
  return time_programs(division_.shape, programs_, times);
}

Forecast StepForecaster::forecast(const Options& options) {
  const Costs all = costs(options);
  Forecast forecast = summarise(options, all);
  if (all.size() == 1) return forecast;
  const ProgramTimes times = simulate(all);
  const auto simulated = static_cast<double>(simulated_micro_batches());
  const double filling = times.makespan - simulated * pace_of(all);
  forecast.seconds += filling;
  double busy = 0;
  for (const double idle : times.idle)
    busy += (times.makespan - idle) / simulated / static_cast<double>(all.size());
  const auto count = static_cast<double>(division_.micro_batches);
  forecast.bubble = 1 - count * busy / (count * pace_of(all) + filling);
  return forecast;
}

Timeline StepForecaster::picture(const Options& options) {
  const Costs all = costs(options);
  const ProgramTimes times = simulate(all);
  Timeline timeline{"A plan for Aliquot"};
  timeline.text = "The pictures are a simulation of the first layout, on one rank of each stage";
  if (simulated_micro_batches() < division_.micro_batches) {
    timeline.text += concat(", with ", simulated_micro_batches(), " of its ",
                            division_.micro_batches, " micro-batches");
  }
  timeline.text += ".";
  for (size_t position = 0; position < all.size(); ++position) {
    timeline.ranks.push_back(
        plan_timeline(division_, all[position], times.passes[position], times.makespan));
    timeline.ranks.back().rank = positions_[position].rank();
  }
  return timeline;
}

}  // namespace aliquot
