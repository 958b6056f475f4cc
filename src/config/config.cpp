#include "config/config.h"

#include <algorithm>

#include "base/error.h"
#include "config/compatibility.h"
#include "config/declaration.h"

namespace aliquot {
namespace {

/// In the order of Format.
std::vector<std::string> precision_names() {
  return {"fp32", "bf16", "fp16"};
}

/// `names` are in the order of the enumerators, and `text` is one of them.
template <class Enum>
Enum enumerator(const std::vector<std::string>& names, const std::string& text) {
  return static_cast<Enum>(std::ranges::find(names, text) - names.begin());
}

config::Pipeline resolve_pipeline(const Options& options) {
  const int ranks = options.pipeline;
  auto schedule = enumerator<Schedule>(schedule_names(), options.schedule);
  // With one stage and one micro-batch a step, PipeDream is synchronous.
  if (options.update_in_backward && schedule == Schedule::kPipeDream) schedule = Schedule::k1F1B;
  const bool interleaved = schedule == Schedule::kInterleaved && ranks > 1;
  const int stages = static_cast<int>(options.cuts.size()) + 1;
  if (stages > 1 && (interleaved ? stages % ranks != 0 : stages != ranks)) {
    fail<OptionError>("cuts makes ", stages, " stages, but pipeline=", ranks, " needs ",
                      interleaved ? "a multiple of " : "", ranks,
                      "; name the first module of each stage but the first");
  }
  std::vector<int> replicas = options.replicas.value_or(std::vector(ranks, 1));
  if (!replicas.empty() && (std::ssize(replicas) != ranks || std::ranges::min(replicas) < 1)) {
    fail<OptionError>("replicas must have a number of at least 1 for each of the ", ranks,
                      " stages");
  }
  int chunks = 1;
  if (interleaved) chunks = options.cuts.empty() ? 2 : stages / ranks;
  return {ranks, chunks, schedule, options.cuts, std::move(replicas)};
}

config::StepMode resolve_step(const Options& options, Schedule schedule) {
  if (options.average_every) return config::LocalSgd{*options.average_every};
  if (options.update_in_backward) return config::InBackward{};
  if (options.staleness) return config::Served{*options.staleness};
  if (is_asynchronous(schedule)) return config::Delayed{options.vertical_sync};
  return config::Synchronous{};
}

Policy resolve_policy(const Options& options) {
  Policy policy = zero_preset(options.stage);
  policy.served = options.staleness.has_value();
  if (policy.served) policy.gradients = Placement::kWhole;
  if (options.update_in_backward) policy.gradients = Placement::kSharded;
  policy.host_copy = options.host_copy;
  policy.compress_weights = options.compress && options.compress != "gradients";
  policy.compress_gradients = options.compress && options.compress != "weights";
  policy.overlap_param_gather = options.overlap_param_gather;
  policy.byte_moments = options.moments == "8bit";
  policy.optimizer_in_backward = options.update_in_backward;
  return policy;
}

std::optional<Locations> resolve_offload(const Options& options) {
  if (!options.offload && !options.offload_optimizer) return std::nullopt;
  const auto location = [](const std::optional<std::string>& tier, Location unset) {
    if (!tier) return unset;
    return *tier == "host" ? Location::kHost : Location::kDisk;
  };
  const Location all = location(options.offload, Location::kDevice);
  return Locations{all, all, location(options.offload_optimizer, all)};
}

config::ShardGroup resolve_shard_group(const Options& options) {
  using Span = config::ShardGroup::Span;
  if (!options.shard_within) return {options.average_every ? Span::kHost : Span::kJob};
  const int* ranks = std::get_if<int>(&*options.shard_within);
  if (ranks == nullptr) return {Span::kHost};
  return {Span::kRanks, *ranks};
}

}  // namespace

Policy Config::policy_on(const Hosts& hosts) const {
  Policy result = policy;
  // Inside a host, reducing during backward would not be worth the memory.
  result.separate_sums =
      policy.gradients == Placement::kWhole && (policy.served || hosts.count() > 1);
  return result;
}

Config resolve(const Options& options) {
  check_domains(options);
  const Policy policy = resolve_policy(options);
  check_compatibility(options);
  const config::Pipeline pipeline = resolve_pipeline(options);
  std::optional<Format> precision;
  if (options.precision != "auto") precision = parse_precision("precision", options.precision);
  std::optional<config::Activations> activations;
  if (options.activations)
    activations = enumerator<config::Activations>(activations_names(), *options.activations);
  const bool tiles_by_default = options.context > 1 || (options.memory && !activations &&
                                                        pipeline.ranks == 1 && options.tensor == 1);
  return {.given = options,
          .step = resolve_step(options, pipeline.schedule),
          .policy = policy,
          .offload = resolve_offload(options),
          .offload_dir = options.offload_dir,
          .activations = activations,
          .memory = options.memory,
          .tiling = options.tile_bytes ? *options.tile_bytes > 0 : tiles_by_default,
          .tile_bytes = options.tile_bytes == 0 ? std::nullopt : options.tile_bytes,
          .precision = precision,
          .keep_fp32 = options.keep_fp32,
          .max_grad_norm = options.max_grad_norm,
          .shard_group = resolve_shard_group(options),
          .pipeline = pipeline,
          .tensor = options.tensor,
          .tensor_plan = options.tensor_plan,
          .context = options.context,
          .experts = options.experts,
          .expert_modules = options.expert_modules,
          .shared_memory = options.transport == "auto",
          .unit_bytes = options.unit_bytes,
          .timeout = options.timeout,
          .moves_model = options.device.has_value(),
          .weights = options.weights,
          .weights_ignore = options.weights_ignore};
}

ActivationPolicy activation_policy_of(const Config& config) {
  using config::Activations;
  if (config.memory && !config.activations) return {true, true};
  const bool gpipe = config.pipeline.schedule == Schedule::kGPipe && config.pipeline.ranks > 1;
  const Activations asked =
      config.activations.value_or(gpipe ? Activations::kRecompute : Activations::kKeep);
  return {asked == Activations::kRecompute, asked == Activations::kSwap};
}

Format parse_precision(std::string_view option, const std::string& text) {
  check_choice(option, text, precision_names());
  return enumerator<Format>(precision_names(), text);
}

std::string precision_name(Format format) {
  return precision_names().at(static_cast<size_t>(format));
}

}  // namespace aliquot
