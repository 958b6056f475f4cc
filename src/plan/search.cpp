#include "plan/search.h"

#include <bit>
#include <cmath>

#include "base/error.h"
#include "comm/sequencer.h"
#include "config/declaration.h"
#include "engine/arrange.h"
#include "plan/local_trace.h"

namespace aliquot {
namespace {

constexpr int kLongestPipelineTried = 64;
constexpr int kLargestContextTried = 64;
constexpr const char* kUsualOffloadDir = "scratch";
constexpr const char* kNotWithReference =
    "pipelines and tensor parallelism are not planned with a reference model";

/// Orders those that fit from the quickest, and then the others from the smallest.
auto preference(const Forecast& each) {
  return std::tuple(!each.fits, each.fits ? each.seconds : 0, each.peak.bytes, each.seconds);
}

/// The one that is `given`; or else those up to `most` that divide `ranks` and are a power of two,
/// three times one, or all of them.
std::vector<int> degrees(std::optional<int> given, int ranks, int most) {
  if (given) return {*given};
  std::vector<int> found;
  for (int degree = 1; degree <= std::min(ranks, most); ++degree) {
    const int odd = degree >> std::countr_zero(static_cast<unsigned>(degree));
    if (ranks % degree == 0 && (odd <= 3 || degree == ranks)) found.push_back(degree);
  }
  return found;
}

/// A value of PlanOptions::offload, and the option of `prepare` that it sets.
struct OffloadChoice {
  const char* name;
  Location tier;
  std::optional<std::string> Options::*option;
};

/// From near to far.
constexpr auto kOffloadChoices = std::to_array<OffloadChoice>({
    {"none", Location::kDevice, nullptr},
    {"optimizer-host", Location::kHost, &Options::offload_optimizer},
    {"host", Location::kHost, &Options::offload},
    {"optimizer-disk", Location::kDisk, &Options::offload_optimizer},
    {"disk", Location::kDisk, &Options::offload},
});

bool is_allowed(const OffloadChoice& choice, const PlanOptions& options) {
  return options.offload.value_or(choice.name) == choice.name;
}

bool has_tier(const Hardware& hardware, Location tier) {
  if (tier == Location::kHost) return !hardware.device.is_cpu();
  return tier == Location::kDevice || hardware.cluster.to_disk > 0;
}

bool allows_tier(const PlanOptions& options, Location tier) {
  return std::ranges::any_of(kOffloadChoices, [&](const OffloadChoice& choice) {
    return choice.tier == tier && is_allowed(choice, options);
  });
}

}  // namespace

void check_offload_name(const std::string& name) {
  const auto name_of = [](const OffloadChoice& choice) { return std::string(choice.name); };
  check_choice("offload", name, c10::fmap(kOffloadChoices, name_of));
}

double capacity_for_state(const Hardware& hardware, const PlanOptions& options) {
  const Cluster& cluster = hardware.cluster;
  const auto share = [&](Location tier, double bytes) {
    const bool usable = has_tier(hardware, tier) && allows_tier(options, tier);
    return usable ? bytes / hardware.local_ranks() : 0;
  };
  const double disk = cluster.disk_space > 0 ? static_cast<double>(cluster.disk_space) : HUGE_VAL;
  return static_cast<double>(cluster.device_memory) +
         share(Location::kHost, static_cast<double>(cluster.host_memory)) +
         share(Location::kDisk, disk);
}

std::string offload_name(const Options& options) {
  if (options.offload_optimizer) return "optimizer-" + *options.offload_optimizer;
  return options.offload.value_or("none");
}

LayoutSearch::LayoutSearch(const ModelTrace& model, const Hardware& hardware,
                           const PlanOptions& options)
    : model_(model), hardware_(hardware), options_(options) {
  if (options.experts == 1) return;
  try {
    std::vector<ParameterSpec> specs = model.blueprint.specs;
    const auto counts = transformed(
        find_experts(specs, options.expert_modules, model.built.spec.tensor_hints.own_experts),
        &ExpertModule::count);
    if (!counts.empty()) expert_count_ = std::ranges::min(counts);
  } catch (const OptionError& error) {
    if (!options.expert_modules.empty()) throw;
    notes_.insert(error.what());
  }
}

LayoutSearch::Degrees LayoutSearch::given() const {
  return {options_.pipeline.value_or(1), options_.tensor.value_or(1), options_.context.value_or(1),
          options_.experts.value_or(1)};
}

Config LayoutSearch::base(Degrees degrees) const {
  Options options{.precision = precision_name(hardware_.precision),
                  .pipeline = degrees.pipeline,
                  .tensor = degrees.tensor};
  options.context = degrees.context;
  if (degrees.pipeline > 1) options.schedule = options_.schedule;
  if (degrees.tensor > 1) options.tensor_plan = options_.tensor_plan;
  if (degrees.experts > 1) {
    options.experts = degrees.experts;
    options.expert_modules = options_.expert_modules;
  }
  return resolve(options);
}

const LayoutSearch::Local& LayoutSearch::local(const Config& config) {
  const std::pair key(config.context, config.experts.value_or(1));
  if (const auto found = locals_.find(key); found != locals_.end()) return found->second;
  Local own{key == std::pair(1, 1)
                ? std::shared_ptr<const ModelTrace>(std::shared_ptr<void>(), &model_)
                : std::make_shared<const ModelTrace>(local_trace(model_, config)),
            {}};
  own.specs = own.model->blueprint.specs;
  for (ParameterSpec& spec : own.specs) {
    // fp16 has the whole master weight that the paper counts.
    if (options_.classic && is_half(spec.format)) spec.format = Format::kF16;
  }
  return locals_.emplace(key, std::move(own)).first->second;
}

const std::vector<Split>& LayoutSearch::splits(const Config& config) {
  if (config.tensor > 1 && model_.built.runs_reference) fail<OptionError>(kNotWithReference);
  if (config.tensor > 1 && model_.built.quantised_weights > 0) {
    fail<OptionError>(
        "tensor parallelism does not divide a quantised layer's work, and stage 3 shards its "
        "weights");
  }
  if (!splits_.contains(config.tensor))
    splits_.emplace(config.tensor, splits_of(model_.built.spec, model_.blueprint, config));
  return splits_.at(config.tensor);
}

// With no budget and no replicas, `prepare` cuts a model alike on any cluster.
const StagePlan& LayoutSearch::cuts(const Config& config) {
  const std::pair key(config.pipeline.ranks, config.experts.has_value());
  if (const auto found = cuts_.find(key); found != cuts_.end()) return found->second;
  StagePlan plan;
  const Blueprint& blueprint = local(config).model->blueprint;
  plan.users.assign(blueprint.specs.size(), {0});
  if (config.pipeline.ranks > 1) {
    if (model_.built.runs_reference) fail<OptionError>(kNotWithReference);
    if (!model_.graph) fail<OptionError>(model_.why_whole);
    const Grid grid{1, std::vector(config.pipeline.ranks, 1)};
    const Hosts hosts{std::vector<std::string>(config.pipeline.ranks)};
    const std::vector<Split> whole(blueprint.specs.size());
    plan = choose_cuts(*model_.graph, request_cuts(blueprint, whole, grid, hosts, config)).plan;
  }
  return cuts_.emplace(key, std::move(plan)).first->second;
}

Parallelism LayoutSearch::divide(const Config& config) {
  check_interrupt();
  const auto& [model, specs] = local(config);
  Parallelism own{*model, hardware_, specs, hardware_.hosts(), config.pipeline.schedule};
  Grid grid = make_grid(config, own.hosts.ranks());
  grid.order_by_host(own.hosts);
  own.shape = {grid.replicas, config.pipeline.chunks};
  own.shares = shares_of(*model, splits(config));
  own.stages = divide_into_stages(*model, own.shares, cuts(config));
  own.arrangement = {grid, placements_of(cuts(config), splits(config), config.pipeline.ranks)};
  const int64_t rows = options_.micro_batch * grid.data_size();
  const int64_t batch = options_.batch.value_or(options_.micro_batch * own.hosts.ranks());
  own.micro_batches = (batch + rows - 1) / rows;
  return own;
}

void LayoutSearch::add_parallelisms(std::vector<Config>& found, Degrees degrees) {
  const int shard_ranks = hardware_.cluster.ranks / degrees.tensor / degrees.pipeline;
  if (shard_ranks % degrees.context != 0 || shard_ranks % degrees.experts != 0) return;
  const Config config = base(degrees);
  splits(config);
  cuts(config);
  const int64_t rows = options_.micro_batch * (shard_ranks / degrees.context);
  if (options_.batch.value_or(rows) % rows != 0) {
    notes_.insert(concat("layouts whose data-parallel ranks cannot share batch=",
                         options_.batch.value_or(rows), " equally"));
    return;
  }
  found.push_back(config);
  if (options_.experts || degrees.experts > 1 || options_.stage == 0) return;
  degrees.experts = std::min(expert_count_, shard_ranks);
  while (degrees.experts > 1 && shard_ranks % degrees.experts != 0) --degrees.experts;
  try {
    if (degrees.experts > 1) add_parallelisms(found, degrees);
  } catch (const OptionError& error) {
    notes_.insert(error.what());
  }
}

std::vector<Config> LayoutSearch::parallelisms(bool further) {
  const int ranks = hardware_.cluster.ranks;
  const Degrees fixed = given();
  // What was asked for must be possible. What is only tried need not be.
  const Config asked = base(fixed);
  make_grid(asked, ranks);
  splits(asked);
  cuts(asked);
  local(asked);
  if (further && (options_.context || !has_sample_to_split(model_))) return {};
  std::vector<Config> found;
  for (const int tensor :
       degrees(options_.tensor, ranks / fixed.pipeline, hardware_.local_ranks())) {
    // The one axis that is searched beside `tensor`.
    const std::vector<int> tried =
        further ? degrees(std::nullopt, ranks / tensor / fixed.pipeline, kLargestContextTried)
                : degrees(options_.pipeline, ranks / tensor, kLongestPipelineTried);
    for (const int degree : tried) {
      Degrees own = fixed;
      own.tensor = tensor;
      (further ? own.context : own.pipeline) = degree;
      try {
        if (!further || degree > 1) add_parallelisms(found, own);
      } catch (const OptionError& error) {
        // Only the first is worth saying, as larger degrees fail for the same reason.
        if (degree <= 2 && tensor <= 2) notes_.insert(error.what());
        break;
      }
    }
  }
  return found;
}

std::vector<int> LayoutSearch::stages(const Config& parallelism) const {
  if (options_.stage) return {*options_.stage};
  const bool alone = parallelism.pipeline.ranks * parallelism.tensor == hardware_.cluster.ranks;
  if (alone) return {3};
  return parallelism.experts ? std::vector{1, 2, 3} : std::vector{0, 1, 2, 3};
}

std::vector<Config> LayoutSearch::memory_options(const Config& parallelism, int stage) const {
  const Location swap_tier = hardware_.device.is_cpu() ? Location::kDisk : Location::kHost;
  std::vector<Config> found;
  for (const OffloadChoice& offload : kOffloadChoices) {
    if (!is_allowed(offload, options_) || !has_tier(hardware_, offload.tier)) continue;
    for (const std::string& activations : activations_names()) {
      if (options_.activations.value_or(activations) != activations) continue;
      Options options = parallelism.given;
      options.stage = stage;
      options.activations = activations;
      const bool swaps = activation_policy_of(resolve(options)).swap;
      if (swaps && !has_tier(hardware_, swap_tier)) continue;
      if (offload.option != nullptr)
        options.*offload.option = offload.tier == Location::kHost ? "host" : "disk";
      if (offload.tier == Location::kDisk || (swaps && swap_tier == Location::kDisk))
        options.offload_dir = options_.offload_dir.value_or(kUsualOffloadDir);
      found.push_back(resolve(options));
    }
  }
  if (found.empty()) {
    fail<OptionError>(options_.offload && allows_tier(options_, Location::kHost)
                          ? "on a CPU the host's memory is the device's; offload to the disk"
                          : "this cluster has no disk; give offload_dir, to_disk or disk_space");
  }
  return found;
}

TiledLayout LayoutSearch::tiled(const Config& parallelism, int stage) {
  if (options_.activations || parallelism.pipeline.ranks > 1 || parallelism.tensor > 1) return {};
  if (model_.reference)
    return {.why_not = "tiling, as memory= does not count a reference model's weights"};
  return search_tiles(divide(parallelism), memory_options(parallelism, stage),
                      options_.offload_dir.value_or(kUsualOffloadDir));
}

Timeline LayoutSearch::picture(const Forecast& layout) {
  const Config config = resolve(layout.options);
  if (layout.tile_bytes == 0) return StepForecaster(divide(config)).picture(config);
  return picture_tiles(
      divide(config),
      tiled(base({1, 1, config.context, config.experts.value_or(1)}), layout.options.stage));
}

void LayoutSearch::add_layouts(std::vector<Forecast>& found, const Config& parallelism) {
  const bool simplest = found.empty();
  StepForecaster forecaster(divide(parallelism));
  for (const int stage : stages(parallelism)) {
    const std::vector<Config> tried = memory_options(parallelism, stage);
    std::vector<Forecast> estimates;
    // Offloading and recomputing cost time, so they are tried only if the first does not fit.
    for (size_t i = 0; i < tried.size() && (i == 0 || !estimates.front().fits); ++i)
      estimates.push_back(forecaster.estimate(tried[i]));
    const auto best = std::ranges::min_element(estimates, {}, preference);
    found.push_back(forecaster.forecast(tried[best - estimates.begin()]));
    if (simplest && best != estimates.begin()) found.push_back(forecaster.forecast(tried.front()));
    if (best->fits) continue;
    const TiledLayout with_tiles = tiled(parallelism, stage);
    if (with_tiles.forecast) found.push_back(*with_tiles.forecast);
    if (with_tiles.forecast || !with_tiles.why_not.empty()) why_not_tiled_ = with_tiles.why_not;
  }
}

std::vector<Forecast> LayoutSearch::layouts() {
  std::vector<Forecast> found;
  for (const Config& parallelism : parallelisms(false)) add_layouts(found, parallelism);
  const int64_t rows = options_.micro_batch * hardware_.cluster.ranks;
  const auto fits_whole = [](const Forecast& each) { return each.fits && each.tile_bytes == 0; };
  if (options_.batch.value_or(rows) < rows || std::ranges::none_of(found, fits_whole)) {
    for (const Config& parallelism : parallelisms(true)) add_layouts(found, parallelism);
  }
  if (found.empty()) {
    fail<OptionError>(
        "no layout on ", hardware_.cluster.ranks,
        " ranks gives each data-parallel rank an equal share of batch=", options_.batch.value_or(0),
        "; use a multiple of ", options_.micro_batch * hardware_.cluster.ranks);
  }
  std::ranges::stable_sort(found, {}, preference);
  if (!found.front().fits && !why_not_tiled_.empty()) notes_.insert(why_not_tiled_);
  return found;
}

bool LayoutSearch::any_fits() {
  std::vector<Config> all = parallelisms(false);
  // The state is spread alike in all, and tensor parallelism leaves the least beside it.
  std::ranges::stable_sort(all, std::greater(), &Config::tensor);
  std::ranges::reverse_copy(parallelisms(true), std::back_inserter(all));
  for (const Config& parallelism : all) {
    StepForecaster forecaster(divide(parallelism));
    // Lower stages only hold more, but for a few buffers.
    const int stage = stages(parallelism).back();
    for (const Config& config : memory_options(parallelism, stage)) {
      if (forecaster.estimate(config).fits) return true;
    }
    if (tiled(parallelism, stage).forecast) return true;
  }
  return false;
}

std::array<int64_t, 4> LayoutSearch::state_bytes() {
  const Parallelism asked = divide(base(given()));
  std::array<int64_t, 4> most{};
  for (int rank = 0; rank < asked.shape.pipeline_ranks(); ++rank) {
    const RankForecaster forecaster(asked, rank);
    for (int stage = 0; stage < std::ssize(most); ++stage) {
      most.at(stage) = std::max(most.at(stage), forecaster.state_bytes(zero_preset(stage)));
    }
  }
  return most;
}

}  // namespace aliquot
