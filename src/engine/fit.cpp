#include "engine/fit.h"

#include <cmath>
#include <set>

#include "activations/manager.h"
#include "activations/profiler.h"
#include "engine/offload.h"
#include "init/deferred.h"
#include "internals/keys.h"
#include "internals/tensors.h"
#include "memory/resident.h"
#include "model/agreement.h"
#include "model/sharded_model.h"
#include "solver/budget.h"

namespace aliquot {
namespace {

// What building a model adds beside its tensors: code that is paged in, and each module's objects.
constexpr int64_t kBuildingBytes = 3 * kMiB;
constexpr int64_t kBuildingBytesPerTensor = 3 * kKiB;

// What training adds that the example does not: the update's code, and Python's for the optimizer.
constexpr int64_t kUnmeasuredBytes = 2 * kMiB;

// The first error to pass through torch pages in 3 to 4 MiB of unwind tables and code, and a pass
// grows between two checks. A budget's margin is at least this, so no plan reaches into it.
constexpr int64_t kRefusingBytes = 6 * kMiB;

/// From near to far.
std::vector<Locations> candidate_locations(const Blueprint& blueprint) {
  const Config& config = blueprint.config;
  std::vector<Locations> candidates{locations_of(config, blueprint.device)};
  if (!config.memory || config.offload || blueprint.unfused) return candidates;
  constexpr Location kHere = Location::kDevice;
  for (const Location far : {Location::kHost, Location::kDisk}) {
    if (far == Location::kHost ? !has_host_tier(blueprint.device) : !config.offload_dir) continue;
    candidates.insert(candidates.end(), {{kHere, kHere, far}, {kHere, far, far}, {far, far, far}});
  }
  return candidates;
}

StateOption timed_option(Shards& shards, const ActivationManager& manager, Locations locations,
                         const Blueprint& blueprint) {
  const ShardStore& store = shards.store();
  const Layout& layout = store.layout();
  const int moments = blueprint.moments;
  Policy policy = store.policy();
  policy.locations = locations;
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

/// Collective. An error in the example comes out as it is on its own rank.
PassProfile measure_example(Executor& executor, const ModelSpec& model, const ExampleSpec& example,
                            Tier* tier) {
  ShardedParams& params = executor.setting().params;
  Shards& shards = params.shards();
  const ShardStore& store = shards.store();
  const auto private_bytes = [&] {
    const Footprint held = store.ledger()->held();
    if (!shards.setting().shared_memory) return held.total();
    const bool shared = store.policy().weights == Placement::kSharded && !store.policy().served &&
                        !store.is_offloaded(StateKind::kWeights);
    return held.total() - shards.setting().transport_bytes - (shared ? held[Kind::kWeights] : 0);
  };
  PassProfile profile;
  std::exception_ptr own;
  // By model: the parameters that have no edit waiting, and must have none afterwards.
  std::vector<std::pair<std::shared_ptr<ShardedParams>, std::vector<int>>> unedited;
  for (const std::shared_ptr<ShardedParams>& each : ShardedParams::all()) {
    each->allow_merging_early(false);
    each->weights().notice_raw_edits();
    std::vector<int>& parameters = unedited.emplace_back(each, std::vector<int>()).second;
    for (int parameter = 0; parameter < each->weights().count(); ++parameter) {
      if (each->weights().edits().find(parameter) == nullptr) parameters.push_back(parameter);
    }
  }
  const auto problem = first_error(shards, kPrepare, [&] {
    try {
      trim_heap();
      const Intercepted users_code;
      const auto loss = [&] {
        at::Tensor value = executor.dry_run({model.example, example.leave}, model.buffers);
        check_loss(value);
        // A pipeline's first stages may be frozen.
        if (params.traits().trained && !value.requires_grad() &&
            executor.setting().plan.stages() == 1) {
          fail<OptionError>(
              "the loss of example= has no gradient, so its backward pass cannot be measured; do "
              "not detach it");
        }
        return value;
      };
      std::vector<at::Tensor> lasting = example.data;
      for (const NamedTensor& buffer : model.buffers) lasting.push_back(buffer.tensor);
      profile = profile_dry_run({params, loss, private_bytes, tier, std::move(lasting)});
    } catch (...) {
      own = std::current_exception();
      executor.abandon_stages("example= failed");
      throw;
    }
  });
  executor.end_dry_run();
  for (const auto& [each, parameters] : unedited) {
    each->allow_merging_early(true);
    each->weights().notice_raw_edits();
    each->weights().refresh(parameters);
  }
  if (own) std::rethrow_exception(own);
  if (problem) fail("example= failed ", *problem);
  return profile;
}

std::string remedies(const Config& config, const ShardStore& store, bool unfused) {
  std::vector<std::string> ways{"a smaller micro-batch"};
  if (!config.offload_dir) ways.emplace_back("offload_dir=");
  if (config.activations) ways.emplace_back("leaving activations= unset");
  if (unfused) ways.emplace_back("an optimizer that can be offloaded");
  if (config.policy.weights == Placement::kWhole && store.layout().ranks() > 1)
    ways.emplace_back("a higher stage");
  if (config.policy.optimizer == Placement::kSharded) {
    ways.emplace_back(config.shard_group.span != config::ShardGroup::Span::kJob
                          ? "more ranks in each group of shard_within="
                          : "more ranks");
  }
  return ". To need less, try " + join_words(ways, "or");
}

}  // namespace

int64_t held_before(const std::vector<at::Tensor>& tensors) {
  const at::Device device = tensors.empty() ? at::kCPU : tensors.front().device();
  trim_heap();
  int64_t bytes = resident_bytes(device);
  if (device.is_cpu()) bytes -= kBuildingBytes + kBuildingBytesPerTensor * std::ssize(tensors);
  std::set<StorageId> seen;
  for (const at::Tensor& tensor : tensors) {
    if (!is_plain(tensor) || tensor.device() != device || find_tag(tensor) || is_deferred(tensor) ||
        !seen.insert(storage_id(tensor)).second) {
      continue;
    }
    // A micro-batch may be a slice of a whole data set.
    const auto size = static_cast<int64_t>(std::min(tensor.nbytes(), tensor.storage().nbytes()));
    if (size < static_cast<int64_t>(tensor.storage().nbytes())) seen.erase(storage_id(tensor));
    bytes -= device.is_cpu() && size > 0 ? resident_part(tensor.const_data_ptr(), size) : size;
  }
  return bytes;
}

Locations locations_to_measure_in(const Blueprint& blueprint, const Layout& layout) {
  const Policy& given = blueprint.config.policy;
  const RankSetting setting{!blueprint.device.is_cpu(), true};
  // The nearest of those that take the least.
  return std::ranges::min(candidate_locations(blueprint), {}, [&](Locations locations) {
    const Policy policy{.weights = given.weights,
                        .gradients = given.gradients,
                        .optimizer = given.optimizer,
                        .locations = locations,
                        .served = given.served};
    return predict_step(layout, policy, 0, blueprint.moments, setting).device.total();
  });
}

Fit fit_budget(Executor& executor, const ModelSpec& model, const Blueprint& blueprint,
               const ExampleSpec& example, int64_t step_bytes) {
  const Config& config = blueprint.config;
  ShardedParams& params = executor.setting().params;
  ActivationManager& manager = *executor.setting().manager;
  const Mesh& mesh = executor.setting().mesh;
  Shards& shards = params.shards();
  const ShardStore& store = shards.store();
  PassProfile profile = measure_example(executor, model, example, manager.swapper.tier());
  const int64_t between = executor.bytes_between_stages(config.pipeline.usual_micro_batches());
  for (Trace::Operator& op : profile.trace.operators) {
    for (int64_t* bytes : {&op.forward_peak, &op.backward_start, &op.backward_peak})
      *bytes += between;
  }
  const int64_t other =
      std::max<int64_t>(0, profile.other_bytes - example.held_before) + kUnmeasuredBytes;

  std::vector<StateOption> states;
  run_collectively<OptionError>(shards, kPrepare, [&] {
    for (const Locations locations : candidate_locations(blueprint)) {
      // Weights that were not worth moving away to be measured never are.
      if (locations.weights != Location::kDevice && !store.is_offloaded(StateKind::kWeights))
        continue;
      StateOption& state = states.emplace_back(timed_option(shards, manager, locations, blueprint));
      state.bytes[Kind::kWeights] += executor.stash_bytes();
      state.bytes[Kind::kBuffers] += step_bytes;
    }
  });
  const int64_t passes = executor.passes_in_flight(config.pipeline.usual_micro_batches());
  const int64_t usable =
      std::min(*config.memory, device_headroom(store.device(), example.held_before));
  const std::string shortfall =
      usable == *config.memory
          ? ""
          : concat(". You gave memory=", format_bytes(*config.memory),
                   ", but the device has room for only ", format_bytes(usable));
  const int64_t most_on_host = std::ranges::max(states, {}, &StateOption::on_host).on_host;
  const int64_t host_headroom = share_of_host(mesh, store, most_on_host, kPrepare);

  const auto budget_with = [&](const std::shared_ptr<Planner>& planner) {
    return Budget(usable, other, example.output_bytes(), *planner);
  };
  // By state. `without_swaps` is for those that leave the host no headroom for activations.
  std::vector<std::shared_ptr<Planner>> planners;
  std::vector<Budget::Choice> choices;
  std::shared_ptr<Planner> without_swaps;
  run_collectively<OptionError>(shards, kPrepare, [&] {
    const auto make_planner = [&](Trace trace, Tier* swap_to) {
      const ActivationPolicy allowed{manager.activation_policy.recompute, swap_to != nullptr};
      return std::make_shared<Planner>(std::move(trace), allowed,
                                       allowed.swap ? swap_to->bandwidth() : 1, passes - 1);
    };
    const auto usual = make_planner(std::move(profile.trace), manager.swapper.tier());
    for (const StateOption& state : states) {
      Budget::Choice& choice = choices.emplace_back(budget_with(usual).choose(state));
      const int64_t swapped = passes * choice.plan.outcome.swapped;
      const bool overflows = swapped > 0 && swapped > host_headroom - state.on_host;
      if (overflows && !without_swaps) without_swaps = make_planner(usual->trace(), nullptr);
      if (overflows) choice = budget_with(without_swaps).choose(state);
      if (state.on_host > host_headroom) choice.seconds = HUGE_VAL;
      planners.push_back(overflows ? without_swaps : usual);
    }
  });

  // The slowest rank sets the pace.
  auto seconds = c10::fmap(choices, [](const Budget::Choice& each) { return each.seconds; });
  for (const std::vector<double>& of_rank : shards.all_gather_object(kPrepare, seconds)) {
    for (size_t i = 0; i < seconds.size(); ++i) seconds[i] = std::max(seconds[i], of_rank[i]);
  }
  const size_t best = std::min_element(seconds.begin(), seconds.end()) - seconds.begin();
  if (std::ranges::max(mesh.all_gather_object(kPrepare, std::isinf(seconds[best]) ? 1 : 0)) > 0) {
    const auto cost = [&](const StateOption& each) {
      return std::pair(each.on_host > host_headroom, each.bytes.total() + each.reserve);
    };
    const StateOption& least = *std::ranges::min_element(states, {}, cost);
    const Budget budget = budget_with(planners[&least - states.data()]);
    const bool host_is_full = least.on_host > host_headroom;
    std::string why = host_is_full ? concat("the offloaded state needs ",
                                            format_bytes(least.on_host), " of the host's memory")
                                   : budget.explain_refusal(least);
    why += shortfall;
    if (without_swaps || most_on_host > host_headroom) {
      why += concat(". The host has only ", format_bytes(host_headroom),
                    " free for this rank, which limits what can be offloaded or swapped");
    }
    const std::vector<int64_t> needs = mesh.all_gather_object(
        kPrepare, host_is_full ? INT64_MAX : budget.smallest(least) - usable);
    const auto neediest = std::max_element(needs.begin(), needs.end()) - needs.begin();
    fail<OptionError>(needs.size() > 1 ? concat("on rank ", neediest, ", ") : "",
                      mesh.all_gather_object(kPrepare, why)[neediest],
                      remedies(config, store, blueprint.unfused));
  }

  const StateOption& state = states[best];
  Budget::Choice& choice = choices[best];
  // Between dI and dW a pass would hold on to much of what the plan drops.
  const int64_t dropped = choice.plan.outcome.recomputed + choice.plan.outcome.swapped;
  const bool whole_passes = config.pipeline.schedule == Schedule::kZeroBubble &&
                            std::ranges::max(mesh.all_gather_object(kPrepare, dropped)) > 0;
  if (whole_passes) executor.stop_splitting_backward();
  reserve_disk_space(shards, state.locations, blueprint.moments, kPrepare);
  if (state.locations != store.policy().locations) params.relocate(state.locations);
  const int64_t counted_twice =
      predict_waiting_gradients(store.layout(), store.policy()) - state.passing / 2;
  Fit fit{budget_with(planners[best]).explain(state, choice.plan, states.front()),
          state.bytes.by_name(), other - counted_twice};
  fit.predicted["activations"] = choice.plan.outcome.peak;
  fit.predicted["other"] = other;
  if (!shortfall.empty()) fit.explanation.insert(fit.explanation.find(".\n"), shortfall);
  if (whole_passes)
    fit.explanation += "\n  There is no headroom to split backward, so expect 1F1B's speed.";
  manager.enforce(
      Follower(planners[best], choice.limit, std::move(choice.plan)),
      {*config.memory, choice.ceiling,
       store.device().is_cpu() ? example.held_before + *config.memory - kRefusingBytes : INT64_MAX},
      concat("this batch does not fit memory=", format_bytes(*config.memory), ", which leaves ",
             format_bytes(choice.ceiling),
             " for a pass's tensors. Use a smaller batch, or pass this one as example= "
             "to learn the budget that it needs. If it is no larger than the example, "
             "the loop holds results that loss_fn does not; let go of them sooner. The "
             "gradients may be incomplete, so call zero_grad() before going on"));
  trim_heap();
  return fit;
}

}  // namespace aliquot
