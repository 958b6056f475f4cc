#include "plan/search.h"

#include <bit>

#include "base/error.h"
#include "comm/sequencer.h"
#include "engine/arrange.h"

namespace aliquot {
namespace {

constexpr int kLongestPipelineTried = 64;

bool is_better(const Forecast& one, const Forecast& other) {
  if (one.fits != other.fits) return one.fits;
  if (!one.fits)
    return std::pair(one.peak.bytes, one.seconds) < std::pair(other.peak.bytes, other.seconds);
  return std::pair(one.seconds, one.peak.bytes) < std::pair(other.seconds, other.peak.bytes);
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

}  // namespace

std::vector<std::string> offload_names() {
  return {"none", "optimizer-host", "host", "optimizer-disk", "disk"};
}

std::string offload_name(const Options& options) {
  if (options.offload_optimizer) return "optimizer-" + *options.offload_optimizer;
  return options.offload.value_or("none");
}

LayoutSearch::LayoutSearch(const Sketch& sketch, const PlanOptions& options)
    : sketch_(sketch), options_(options), specs_(sketch.blueprint.specs) {
  for (ParameterSpec& spec : specs_) {
    // fp16 has the whole master weight that the paper counts.
    if (options.classic && is_half(spec.format)) spec.format = Format::kF16;
  }
}

Options LayoutSearch::base(const Hardware& hardware, int pipeline, int tensor) const {
  Options options{.precision = hardware.precision, .pipeline = pipeline, .tensor = tensor};
  if (pipeline > 1) options.schedule = options_.schedule;
  if (tensor > 1) options.tensor_plan = options_.tensor_plan;
  return options;
}

const std::vector<Split>& LayoutSearch::splits(const Options& options) {
  if (!splits_.contains(options.tensor))
    splits_.emplace(options.tensor, splits_of(sketch_.model, sketch_.blueprint, options));
  return splits_.at(options.tensor);
}

// With no budget and no replicas, `prepare` cuts a model alike on any cluster.
const StagePlan& LayoutSearch::cuts(const Options& options) {
  if (const auto found = cuts_.find(options.pipeline); found != cuts_.end()) return found->second;
  StagePlan plan{.ends = {},
                 .users = std::vector(specs_.size(), std::vector{0}),
                 .lent = {},
                 .explanation = {}};
  if (options.pipeline > 1) {
    if (!sketch_.outline) fail<OptionError>(sketch_.why_whole);
    const Grid grid{1, std::vector(options.pipeline, 1)};
    const Hosts hosts{std::vector<std::string>(options.pipeline)};
    const std::vector<Split> whole(specs_.size());
    plan =
        choose_cuts(*sketch_.outline, request_cuts(sketch_.blueprint, whole, grid, hosts, options))
            .plan;
  }
  return cuts_.emplace(options.pipeline, std::move(plan)).first->second;
}

Division LayoutSearch::divide(const Hardware& hardware, const Options& options) {
  check_interrupt();
  Hosts hosts = hardware.hosts();
  Grid grid = make_grid(options, hosts.ranks());
  grid.seat_by(hosts);
  const int64_t rows = options_.micro_batch * grid.data;
  const int64_t batch = options_.batch.value_or(options_.micro_batch * hosts.ranks());
  const PipelineShape shape{grid.replicas, chunks_of(options)};
  Shares shares = shares_of(sketch_, splits(options));
  std::vector<StageWork> stages = divide_into_stages(sketch_, shares, cuts(options));
  return {sketch_,
          hardware,
          specs_,
          std::move(hosts),
          {std::move(grid), holdings_of(cuts(options), splits(options), options.pipeline)},
          std::move(shares),
          std::move(stages),
          schedule_named(options.schedule),
          shape,
          (batch + rows - 1) / rows};
}

std::vector<Options> LayoutSearch::divisions(const Hardware& hardware) {
  const int ranks = hardware.cluster.ranks;
  const int fixed = options_.pipeline.value_or(1);
  // What was asked for must be possible. What is only tried need not be.
  make_grid(base(hardware, fixed, options_.tensor.value_or(1)), ranks);
  splits(base(hardware, 1, options_.tensor.value_or(1)));
  cuts(base(hardware, fixed, 1));
  std::vector<Options> found;
  for (const int tensor : degrees(options_.tensor, ranks / fixed, hardware.sharing())) {
    for (const int pipeline : degrees(options_.pipeline, ranks / tensor, kLongestPipelineTried)) {
      try {
        const Options options = base(hardware, pipeline, tensor);
        splits(options);
        cuts(options);
        const int64_t rows = options_.micro_batch * (ranks / tensor / pipeline);
        if (options_.batch.value_or(rows) % rows == 0) {
          found.push_back(options);
        } else {
          notes_.insert(concat("layouts whose data-parallel ranks cannot share batch=",
                               *options_.batch, " equally"));
        }
      } catch (const OptionError& error) {
        // Only the first is worth saying, as larger degrees fail for the same reason.
        if (pipeline <= 2 && tensor <= 2) notes_.insert(error.what());
        break;
      }
    }
  }
  return found;
}

std::vector<int> LayoutSearch::stages(const Hardware& hardware, const Options& division) const {
  if (options_.stage) return {*options_.stage};
  const bool alone = division.pipeline * division.tensor == hardware.cluster.ranks;
  return alone ? std::vector{3} : std::vector{0, 1, 2, 3};
}

std::vector<Options> LayoutSearch::remedies(const Hardware& hardware,
                                            const Options& division) const {
  const bool has_host = !hardware.device.is_cpu();
  const bool has_disk = hardware.cluster.to_disk > 0;
  std::vector<Options> found;
  for (const std::string& offload : offload_names()) {
    const std::string tier = offload.substr(offload.find('-') + 1);
    if (options_.offload.value_or(offload) != offload) continue;
    if ((tier == "host" && !has_host) || (tier == "disk" && !has_disk)) continue;
    for (const std::string activations : {"keep", "recompute", "swap"}) {
      if (options_.activations.value_or(activations) != activations) continue;
      if (activations == "swap" && !has_host && !has_disk) continue;
      Options& options = found.emplace_back(division);
      if (tier != "none") (tier == offload ? options.offload : options.offload_optimizer) = tier;
      options.activations = activations;
      if (tier == "disk" || (activations == "swap" && !has_host))
        options.offload_dir = options_.offload_dir.value_or("scratch");
    }
  }
  if (found.empty()) {
    fail<OptionError>(options_.offload.value_or("").ends_with("host")
                          ? "on a CPU the host's memory is the device's; offload to the disk"
                          : "this cluster has no disk; give offload_dir, to_disk or disk_space");
  }
  return found;
}

std::vector<Forecast> LayoutSearch::layouts(const Hardware& hardware) {
  std::vector<Forecast> found;
  for (Options& division : divisions(hardware)) {
    const bool simplest = found.empty();
    StepForecaster forecaster(divide(hardware, division));
    for (const int stage : stages(hardware, division)) {
      division.stage = stage;
      const std::vector<Options> tried = remedies(hardware, division);
      std::vector<Forecast> estimates;
      // Each remedy costs time, so none is tried where none is needed.
      for (size_t i = 0; i < tried.size() && (i == 0 || !estimates.front().fits); ++i)
        estimates.push_back(forecaster.estimate(tried[i]));
      const auto best = std::ranges::min_element(estimates, is_better);
      found.push_back(forecaster.forecast(best->options));
      if (simplest && best != estimates.begin())
        found.push_back(forecaster.forecast(tried.front()));
    }
  }
  if (found.empty()) {
    fail<OptionError>(
        "no layout on ", hardware.cluster.ranks,
        " ranks gives each data-parallel rank an equal share of batch=", options_.batch.value_or(0),
        "; use a multiple of ", options_.micro_batch * hardware.cluster.ranks);
  }
  std::ranges::stable_sort(found, is_better);
  return found;
}

bool LayoutSearch::any_fits(const Hardware& hardware) {
  std::vector<Options> all = divisions(hardware);
  // The state is spread alike in all, and tensor parallelism leaves the least beside it.
  std::ranges::stable_sort(all, std::greater(), &Options::tensor);
  for (Options& division : all) {
    StepForecaster forecaster(divide(hardware, division));
    // Lower stages only hold more, but for a few buffers.
    division.stage = stages(hardware, division).back();
    for (const Options& options : remedies(hardware, division)) {
      if (forecaster.estimate(options).fits) return true;
    }
  }
  return false;
}

std::array<int64_t, 4> LayoutSearch::state_bytes(const Hardware& hardware) {
  const StepForecaster forecaster(
      divide(hardware, base(hardware, options_.pipeline.value_or(1), options_.tensor.value_or(1))));
  std::array<int64_t, 4> bytes{};
  for (int stage = 0; stage < std::ssize(bytes); ++stage)
    bytes.at(stage) = forecaster.state_bytes(stage);
  return bytes;
}

Timeline LayoutSearch::picture(const Hardware& hardware, const Options& options) {
  return StepForecaster(divide(hardware, options)).picture(options);
}

}  // namespace aliquot
