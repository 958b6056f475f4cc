#include "plan/step_forecast.h"

#include "base/transformed.h"

namespace aliquot {
namespace {

/// The seconds for one micro-batch at the slowest pipeline rank.
double pace_of(const std::vector<RankForecaster::Cost>& costs) {
  double slowest = 0;
  for (const RankForecaster::Cost& cost : costs) {
    double seconds = 0;
    for (const RankForecaster::Pass& pass : cost.passes)
      seconds += pass.seconds.forward + pass.seconds.backward_input + pass.seconds.backward_weight;
    slowest = std::max(slowest, seconds);
  }
  return slowest;
}

}  // namespace

StepForecaster::StepForecaster(Parallelism parallelism) : parallelism_(std::move(parallelism)) {
  ranks_.reserve(parallelism_.shape.pipeline_ranks());
  for (int rank = 0; rank < parallelism_.shape.pipeline_ranks(); ++rank)
    ranks_.emplace_back(parallelism_, rank);
}

StepForecaster::Costs StepForecaster::costs(const Config& config) {
  return transformed(ranks_, [&](RankForecaster& rank) { return rank.cost(config); });
}

Forecast StepForecaster::summarise(const Config& config, const Costs& costs) const {
  Forecast forecast{
      config.given, {}, parallelism_.arrangement.grid.data_size(), parallelism_.micro_batches};
  BytesMoved moved;
  double closing = 0;
  double updating = 0;
  for (const RankForecaster::Cost& cost : costs) {
    if (cost.peak.bytes > forecast.peak.bytes) forecast.peak = cost.peak;
    forecast.host_bytes = std::max(forecast.host_bytes, cost.host_bytes);
    forecast.disk_bytes = std::max(forecast.disk_bytes, cost.disk_bytes);
    moved += cost.moved * (1.0 / static_cast<double>(costs.size()));
    closing = std::max(closing, cost.closing_seconds);
    updating = std::max(updating, cost.update_seconds);
  }
  const auto whole = [](double bytes) { return std::llround(std::min(bytes, 9e18)); };
  forecast.traffic = {{"within_host", whole(moved.within_host)},
                      {"between_hosts", whole(moved.between_hosts)},
                      {"host", whole(moved.host)},
                      {"disk", whole(moved.disk)}};
  forecast.collectives = whole(moved.collectives);
  forecast.seconds =
      static_cast<double>(parallelism_.micro_batches) * pace_of(costs) + closing + updating;
  if (const TiledPass* tiles = parallelism_.tiles) {
    forecast.tile_bytes = tiles->tile_bytes;
    forecast.tiled_bytes = tiles->stored_bytes;
  }
  forecast.fits = fits(forecast);
  return forecast;
}

bool StepForecaster::fits(const Forecast& forecast) const {
  const Cluster& cluster = parallelism_.hardware.cluster;
  const int ranks = parallelism_.hardware.local_ranks();
  return forecast.peak.bytes + parallelism_.overhead_bytes() <= cluster.device_memory &&
         forecast.host_bytes <= cluster.host_memory / ranks &&
         (cluster.disk_space == 0 || forecast.disk_bytes <= cluster.disk_space / ranks);
}

int64_t StepForecaster::simulated_micro_batches() const {
  const int64_t ranks = parallelism_.shape.pipeline_ranks();
  // An interleaved schedule takes them in groups of `ranks`.
  const int64_t enough = round_up(std::max<int64_t>(2 * ranks, 16), ranks);
  return std::min(parallelism_.micro_batches, enough + parallelism_.micro_batches % ranks);
}

ProgramTimes StepForecaster::simulate(const Costs& costs) {
  if (programs_.empty())
    programs_ = make_programs(parallelism_.schedule, parallelism_.shape, simulated_micro_batches());
  std::vector<PassTimes> times(parallelism_.stages.size());
  for (const RankForecaster::Cost& cost : costs) {
    for (const RankForecaster::Pass& pass : cost.passes) times[pass.stage] = pass.seconds;
  }
  return time_programs(parallelism_.shape, programs_, times);
}

Forecast StepForecaster::forecast(const Config& config) {
  const Costs all = costs(config);
  Forecast forecast = summarise(config, all);
  if (all.size() == 1) return forecast;
  const ProgramTimes times = simulate(all);
  const auto simulated = static_cast<double>(simulated_micro_batches());
  const double filling = times.makespan - simulated * pace_of(all);
  forecast.seconds += filling;
  double busy = 0;
  for (const double idle : times.idle)
    busy += (times.makespan - idle) / simulated / static_cast<double>(all.size());
  const auto count = static_cast<double>(parallelism_.micro_batches);
  forecast.bubble = 1 - count * busy / (count * pace_of(all) + filling);
  return forecast;
}

}  // namespace aliquot
