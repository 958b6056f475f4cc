#include "engine/state_options.h"

#include "activations/manager.h"
#include "engine/offload.h"
#include "model/agreement.h"
#include "model/sharded_model.h"
#include "solver/tile_sizes.h"

namespace aliquot {
namespace {

/// From near to far.
std::vector<Locations> candidate_locations(const Blueprint& blueprint) {
  if (blueprint.locations) return {*blueprint.locations};
  const Config& config = blueprint.config;
  std::vector<Locations> candidates{locations_of(config, blueprint.device)};
  if (!config.memory || config.offload || !blueprint.can_offload) return candidates;
  constexpr Location kHere = Location::kDevice;
  for (const Location far : {Location::kHost, Location::kDisk}) {
    if (far == Location::kHost ? !has_host_tier(blueprint.device) : !config.offload_dir) continue;
    candidates.insert(candidates.end(), {{kHere, kHere, far}, {kHere, far, far}, {far, far, far}});
  }
  return candidates;
}

StateOption timed_option(Shards& shards, const ActivationManager& manager, Locations locations,
                         const Blueprint& blueprint, int64_t tiled_over) {
  const ShardStore& store = shards.store();
  const Layout& layout = store.layout();
  const int moments = blueprint.moments;
  Policy policy = store.policy();
  policy.locations = locations;
  policy.tiled_units_over = tiled_over;
  const StepPrediction step = predict_step(layout, policy, store.rank(), moments, shards.setting());
  const bool swapping = manager.swapper.tier() != nullptr && !has_host_tier(store.device());
  StateOption option =
      state_option(layout, policy, store.rank(), step, swapping, blueprint.unfused);
  for (const auto& [location, traffic] : {std::pair(Location::kHost, step.host_traffic),
                                          std::pair(Location::kDisk, step.disk_traffic)}) {
    const auto moved = static_cast<double>(traffic.read + traffic.written);
    if (moved > 0) option.seconds += moved / store.tier(location)->bandwidth();
  }
  if (!store.device().is_cpu() && locations.optimizer != Location::kDevice) {
    // The update's own copies run beside it.
    const Location far = locations.optimizer;
    const TierTraffic& traffic = far == Location::kHost ? step.host_traffic : step.disk_traffic;
    const double copying = static_cast<double>(traffic.in_update) / store.tier(far)->bandwidth();
    option.seconds += std::max(0.0, predict_host_update_seconds(layout, policy, moments) - copying);
  }
  option.on_host = step.host.total();
  return option;
}

}  // namespace

Locations locations_to_measure_in(const Blueprint& blueprint, const Layout& layout) {
  const Policy& given = blueprint.config.policy;
  const RankSetting setting{!blueprint.device.is_cpu(), true};
  // The nearest of those that take the least.
  return std::ranges::min(candidate_locations(blueprint), {}, [&](Locations locations) {
    const Policy policy{
        .weights = given.weights,
        .gradients = given.gradients,
        .optimizer = given.optimizer,
        .locations = locations,
        .served = given.served,
        .tiled_units_over = blueprint.config.tiling ? layout.unit_bytes() : INT64_MAX};
    return predict_step(layout, policy, 0, blueprint.moments, setting).device.total();
  });
}

int64_t tiled_units_over(const ShardStore& store, int64_t tile_bytes) {
  const Policy& policy = store.policy();
  if (tile_bytes == 0 || policy.served || policy.host_copy || policy.compress_weights)
    return INT64_MAX;
  return tiled_weight_size(tile_bytes, store.layout().unit_bytes());
}

std::vector<StateOption> state_options(Executor& executor, const Blueprint& blueprint,
                                       StepBytes step_bytes, int64_t tiled_over) {
  Shards& shards = executor.setting().params.shards();
  const ShardStore& store = shards.store();
  const ActivationManager& manager = *executor.setting().manager;
  std::vector<StateOption> states;
  run_collectively<OptionError>(shards, kPrepare, [&] {
    for (const Locations locations : candidate_locations(blueprint)) {
      // Weights that were not worth moving away to be measured never are.
      if (locations.weights != Location::kDevice && !store.is_offloaded(StateKind::kWeights))
        continue;
      StateOption& state =
          states.emplace_back(timed_option(shards, manager, locations, blueprint, tiled_over));
      state.bytes[Kind::kWeights] += executor.stash_bytes();
      state.bytes[Kind::kBuffers] += step_bytes.on_device(locations);
      if (locations.optimizer == Location::kHost) state.on_host += step_bytes.in_tier;
    }
  });
  return states;
}

}  // namespace aliquot
