#include "plan/tiled_search.h"

#include "base/error.h"
#include "solver/tile_sizes.h"

namespace aliquot {
namespace {

Parallelism with_tiles(const Parallelism& whole, const TiledPass& pass) {
  Parallelism own{pass.model,     whole.hardware, whole.specs,       whole.hosts,
                  whole.schedule, whole.shape,    whole.arrangement, whole.shares};
  own.stages = divide_into_stages(pass.model, own.shares, StagePlan());
  own.micro_batches = whole.micro_batches;
  own.tiles = &pass;
  return own;
}

std::string explain_misfit(const TiledPass& pass, bool device_is_full, int64_t room,
                           const Hardware& hardware) {
  const ModelTrace& model = pass.model;
  if (const auto [bytes, call] = pass.undivided; device_is_full && bytes > room / 2) {
    return concat(
        model.trace.operators[call].name, " in ",
        describe_moment(model.layers[model.calls[call].origin], call >= model.forward_calls),
        " cannot be divided, and needs ", format_bytes(bytes), " at once");
  }
  if (hardware.has_tier_for_activations()) {
    return device_is_full
               ? "the state and the tensors that are not tiled leave too little memory"
               : concat("the ", hardware.device.is_cpu() ? "disk" : "host", " has no room for ",
                        format_bytes(pass.stored_bytes), " of stored tiles a rank");
  }
  return concat(format_bytes(pass.stored_bytes),
                " of tiles are stored, and there is no disk; give offload_dir. Without it a run "
                "computes tiles again, which a plan does not forecast");
}

}  // namespace

TiledLayout search_tiles(const Parallelism& whole, const std::vector<Config>& configs,
                         const std::string& offload_dir) {
  const Hardware& hardware = whole.hardware;
  const int64_t memory = hardware.budget(whole.model.lasting_bytes);
  StepForecaster untiled(whole);
  std::vector<Config> possible;
  int64_t room = 0;
  bool state_fits = false;
  for (const Config& config : configs) {
    if (activation_policy_of(config) == ActivationPolicy{}) {
      Forecast state = untiled.estimate(config);
      state.peak.bytes -= state.peak.by_kind.at("activations");
      const int64_t left =
          hardware.cluster.device_memory - whole.overhead_bytes() - state.peak.bytes;
      state_fits = untiled.fits(state) && left > least_workspace(kSmallestTileBytes);
      // `prepare` sizes tiles by the nearest state that leaves half of the budget, or the smallest.
      if (state_fits && room < memory / 2) room = std::max(room, left);
    }
    if (state_fits) possible.push_back(config);
  }
  TiledLayout found;
  if (possible.empty()) return found;

  for (const int64_t tile_bytes : tile_sizes_to_try(room)) {
    check_interrupt();
    const TiledPass pass = tile_pass(whole.model, tile_bytes, hardware);
    if (pass.divided_operators == 0 && pass.undivided.first == 0) continue;
    const Parallelism tiled = with_tiles(whole, pass);
    StepForecaster forecaster(tiled);
    std::optional<Forecast> smallest;
    for (const Config& config : possible) {
      const Forecast each = forecaster.estimate(config);
      if (!smallest || each.peak.bytes < smallest->peak.bytes) smallest = each;
      if (each.fits && (!found.forecast || each.seconds < found.forecast->seconds))
        found = {each, {}, config};
    }
    if (found.forecast) break;
    const bool device_is_full =
        smallest->peak.bytes + tiled.overhead_bytes() > hardware.cluster.device_memory;
    found.why_not = "tiling, as " + explain_misfit(pass, device_is_full, room, hardware);
    if (pass.undivided.first > room) break;
  }
  if (!found.forecast) return found;
  Options& options = found.forecast->options;
  options.activations.reset();
  options.memory = memory;
  if (hardware.device.is_cpu() && hardware.has_tier_for_activations())
    options.offload_dir = offload_dir;
  return found;
}

Timeline picture_tiles(const Parallelism& whole, const TiledLayout& layout) {
  const TiledPass pass = tile_pass(whole.model, layout.forecast.value().tile_bytes, whole.hardware);
  return StepForecaster(with_tiles(whole, pass)).picture(layout.config);
}

}  // namespace aliquot
