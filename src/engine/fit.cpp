#include "engine/fit.h"

#include <cmath>

#include "activations/manager.h"
#include "engine/offload.h"
#include "engine/state_options.h"
#include "memory/resident.h"
#include "model/agreement.h"
#include "model/sharded_model.h"
#include "solver/tile_sizes.h"

namespace aliquot {
namespace {

// What training adds that the example does not: the update's code, and Python's for the optimizer.
constexpr int64_t kUnmeasuredBytes = 2 * kMiB;

// The first error to pass through torch pages in 3 to 4 MiB of unwind tables and code, and a pass
// grows between two checks. A budget's margin is at least this, so no plan reaches into it.
constexpr int64_t kRefusingBytes = 6 * kMiB;
// With Python's traceback and the backtrace of the C++ error.
constexpr int64_t kGivingUpBytes = 8 * kMiB;

// What a first pass adds for good: code and oneDNN's kernels, or cuBLAS's workspaces.
constexpr int64_t kCpuLibraryBytes = 32 * kMiB;
constexpr int64_t kAcceleratorLibraryBytes = 64 * kMiB;

// With no example, a budget must leave this much for tensors.
constexpr int64_t kLeastRoom = 16 * kMiB;
// A budget that is refused anyway is passed by up to this much, to measure what cannot be divided.
constexpr int64_t kLeastRoomToMeasure = 32 * kMiB;

/// What the planners make of one profile, for each state option.
struct Choices {
  /// What the process holds beside state and tensors.
  int64_t other = 0;
  int64_t divided = 0;
  /// See Budget.
  int64_t outputs = 0;
  std::vector<std::shared_ptr<Planner>> planners = {};
  std::vector<Budget::Choice> each = {};
  /// Some state leaves the host no headroom for swapped activations.
  bool host_limits_swaps = false;
  /// The quickest over all ranks, if any fits them all.
  std::optional<size_t> best = std::nullopt;
};

/// One call of `fit_budget`. All of its methods that are not const are collective.
class Fitter {
 public:
  Fitter(Executor& executor, const ModelSpec& model, const Blueprint& blueprint,
         const ExampleSpec& example, StepBytes step_bytes)
      : executor_(executor),
        model_(model),
        blueprint_(blueprint),
        example_(example),
        step_bytes_(step_bytes),
        states_(states_beside(
            manager_.tiler ? config_.tile_bytes.value_or(tile_size_for(*config_.memory)) : 0)),
        most_on_host_(std::ranges::max(states_, {}, &StateOption::on_host).on_host),
        host_headroom_(share_of_host(mesh_, store_, most_on_host_, kPrepare)) {
    if (!manager_.tiler || !store_.tiers().has(Location::kHost)) return;
    // Half, as other activations are swapped there too.
    manager_.tiler->workspace()->cache.limit_tier(
        std::max<int64_t>(0, host_headroom_ - most_on_host_) / 2, store_.tier(Location::kDisk));
  }

  Fit with_example() {
    std::vector<int64_t> sizes;
    if (manager_.tiler) {
      sizes = config_.tile_bytes ? std::vector{*config_.tile_bytes}
                                 : tile_sizes_to_try(agreed_least(nominal_room(roomy_state())));
    }
    // 0 stands for running whole.
    if (!config_.tile_bytes && config_.context == 1) sizes.insert(sizes.begin(), 0);
    for (size_t i = 0;; ++i) {
      const bool last = i + 1 == sizes.size();
      const std::optional<Choices> choices = try_tiles(sizes[i], last);
      if (choices && choices->best) return adopt(*choices);
      if (last) refuse(choices.value());
    }
  }

  Fit without_example() {
    const size_t index =
        std::ranges::max(mesh_.job().all_gather_object(kPrepare, &roomy_state() - states_.data()));
    const StateOption& state = states_[index];
    trim_heap();
    const int64_t other = held_now() - private_bytes(shards_) + allowance();
    const int64_t overhead = std::max<int64_t>(other, 0) + state.bytes.total() + state.reserve;
    const int64_t room = usable_ - Budget::margin_of(usable_) - overhead;
    const int64_t needed = Budget::covering(overhead + kLeastRoom);
    const std::string why = concat(
        "this model does not fit the budget; the smallest that would do is ", needed / kMiB,
        " MiB, and memory is ", format_bytes(usable_), ". Model state takes ",
        format_bytes(state.bytes.total() + state.reserve), ", and ", format_bytes(other),
        " is set aside for libraries and the rest, which example= would measure", shortfall());
    if (agreed_least(room) < kLeastRoom) fail_as_neediest(needed - usable_, why, state, 0);

    const int64_t tile_bytes = set_tiles(agreed_least(nominal_room(state)) * 2 / 3);
    Fit fit{
        concat("memory=", format_bytes(usable_), shortfall(),
               ": with no example, each pass is fitted as it runs.\n  activations: up to ",
               format_bytes(room),
               tile_bytes > 0 ? "; tensors over " + format_bytes(tile_bytes) + " are tiled" : "",
               Budget::describe_state(state), "\n  libraries and the rest: about ",
               format_bytes(other)),
        state.bytes.by_name()};
    return enforce(std::move(fit), state, room, other, std::nullopt, false, room + state.passing);
  }

 private:
  /// Tiles the weights that go with tiles of `tile_bytes`, or none for 0, and gives the options
  /// then.
  std::vector<StateOption> states_beside(int64_t tile_bytes) {
    const int64_t over = tiled_units_over(store_, tile_bytes);
    if (std::exchange(tiled_over_, over) != over)
      params_.weights().residency().tile_units_over(over);
    return state_options(executor_, blueprint_, step_bytes_, over);
  }

  int64_t agreed_least(int64_t own) {
    return std::ranges::min(mesh_.job().all_gather_object(kPrepare, own));
  }
  int64_t held_now() const { return resident_bytes(store_.device()) - example_.held_before; }
  int64_t allowance() const {
    return store_.device().is_cpu() ? kCpuLibraryBytes : kAcceleratorLibraryBytes;
  }

  /// What the budget leaves for tensors. It holds no measured figure, so that reruns tile alike.
  int64_t nominal_room(const StateOption& state) const {
    return usable_ - allowance() - state.bytes.total() - state.reserve;
  }

  /// The nearest that leaves half of the budget, or else the smallest.
  const StateOption& roomy_state() const {
    for (const StateOption& state : states_) {
      if (nominal_room(state) >= usable_ / 2 && state.on_host <= host_headroom_) return state;
    }
    return least_state();
  }

  const StateOption& least_state() const {
    return *std::ranges::min_element(states_, {}, [&](const StateOption& each) {
      return std::pair(each.on_host > host_headroom_, each.bytes.total() + each.reserve);
    });
  }

  /// Gives the size of a tile, or 0 without tiling.
  int64_t set_tiles(int64_t room) const {
    if (!manager_.tiler) return 0;
    manager_.tiler->nominal_room = room;
    return manager_.tiler->workspace()->tile_bytes =
               config_.tile_bytes.value_or(tile_size_for(room));
  }

  MemoryLimits limits(int64_t tensors) const {
    const int64_t spare =
        store_.device().is_cpu() ? kRefusingBytes : Budget::margin_of(usable_) / 2;
    return {store_.device(), *config_.memory, tensors, example_.held_before + usable_ - spare};
  }

  std::string shortfall() const {
    if (usable_ == *config_.memory) return "";
    return concat(". You gave memory=", format_bytes(*config_.memory),
                  ", but the device has room for only ", format_bytes(usable_));
  }

  Budget budget_with(const Choices& choices, Planner& planner) const {
    return {usable_, choices.other, choices.outputs, planner};
  }

  /// Empty if any rank has given up. The `last` attempt runs to the end, to learn what would do.
  std::optional<Choices> try_tiles(int64_t tile_bytes, bool last) {
    states_ = states_beside(tile_bytes);
    trim_heap();
    const int64_t room = usable_ - held_now();
    if (manager_.tiler) {
      manager_.tiler->forget_measurements();
      set_tiles(nominal_room(roomy_state()));
      if (tile_bytes > 0) manager_.tiler->workspace()->tile_bytes = tile_bytes;
    }
    // A rank that stopped early would leave the others waiting in the model's own collectives.
    const bool gives_up = !last && mesh_.world().size() == 1;
    if (manager_.tiler) manager_.tiler->workspace()->may_give_up = !last && !gives_up;
    const Attempt attempt{tile_bytes > 0 ? tiles::Trigger::kLarge : tiles::Trigger::kMeasure,
                          limits(gives_up ? room : std::max(room, kLeastRoomToMeasure)), gives_up};
    const bool hopeless =
        agreed_least(room + private_bytes(shards_) - least_state().bytes.total()) <= 0;
    if (hopeless && !last) return std::nullopt;
    std::optional<PassProfile> profile = measure_example(executor_, model_, example_, attempt);
    const int64_t outputs = example_.output_bytes();
    gave_up_ = gave_up_ || !profile;
    const bool ran_as_asked =
        profile && !(manager_.tiler && (manager_.tiler->has_overflowed() ||
                                        manager_.tiler->workspace()->has_given_up()));
    if (agreed_least(ran_as_asked ? 1 : 0) == 0) return std::nullopt;
    const int64_t beside = executor_.bytes_between_stages(config_.pipeline.usual_micro_batches()) +
                           (profile->divided > 0 ? manager_.tiler->workspace()->least_bytes() : 0);
    for (Trace::Operator& op : profile->trace.operators) {
      for (int64_t* bytes : {&op.forward_peak, &op.backward_start, &op.backward_peak})
        *bytes += beside;
    }
    return choose(*std::move(profile), outputs);
  }

  Choices choose(PassProfile profile, int64_t outputs) {
    Choices choices{
        std::max<int64_t>(0, profile.other_bytes - example_.held_before) + kUnmeasuredBytes,
        profile.divided, outputs};
    const int64_t passes = executor_.passes_in_flight(config_.pipeline.usual_micro_batches());
    run_collectively<OptionError>(shards_, kPrepare, [&] {
      const auto make_planner = [&](Trace trace, Tier* swap_to) {
        const ActivationPolicy allowed{manager_.activation_policy.recompute, swap_to != nullptr};
        return std::make_shared<Planner>(std::move(trace), allowed,
                                         allowed.swap ? swap_to->bandwidth() : 1, passes - 1);
      };
      const auto usual = make_planner(std::move(profile.trace), manager_.swapper.tier());
      std::shared_ptr<Planner> without_swaps;
      for (const StateOption& state : states_) {
        Budget::Choice& choice =
            choices.each.emplace_back(budget_with(choices, *usual).choose(state));
        const int64_t swapped = passes * choice.plan.outcome.swapped;
        const bool overflows = swapped > 0 && swapped > host_headroom_ - state.on_host;
        if (overflows && !without_swaps) without_swaps = make_planner(usual->trace(), nullptr);
        if (overflows) choice = budget_with(choices, *without_swaps).choose(state);
        if (state.on_host > host_headroom_) choice.seconds = HUGE_VAL;
        choices.planners.push_back(overflows ? without_swaps : usual);
      }
      choices.host_limits_swaps = without_swaps != nullptr;
    });

    // The slowest rank sets the pace.
    auto seconds = c10::fmap(choices.each, [](const Budget::Choice& each) { return each.seconds; });
    for (const std::vector<double>& of_rank : shards_.all_gather_object(kPrepare, seconds)) {
      for (size_t i = 0; i < seconds.size(); ++i) seconds[i] = std::max(seconds[i], of_rank[i]);
    }
    const size_t best = std::ranges::min_element(seconds) - seconds.begin();
    if (agreed_least(std::isinf(seconds[best]) ? 0 : 1) > 0) choices.best = best;
    return choices;
  }

  [[noreturn]] void refuse(Choices choices) {
    // Under the budget that is named, a first attempt will give up, and page in an error's code.
    if (choices.divided > 0 && !gave_up_ && mesh_.world().size() == 1 && store_.device().is_cpu())
      choices.other += kGivingUpBytes;
    const StateOption& least = least_state();
    Planner& planner = *choices.planners[&least - states_.data()];
    const Budget budget = budget_with(choices, planner);
    const bool host_is_full = least.on_host > host_headroom_;
    std::string why = host_is_full ? concat("the offloaded state needs ",
                                            format_bytes(least.on_host), " of the host's memory")
                                   : budget.explain_refusal(least);
    if (manager_.tiler && manager_.tiler->workspace()->skipped.first > 0)
      why += ". " + manager_.tiler->workspace()->skipped.second;
    why += shortfall();
    if (choices.host_limits_swaps || most_on_host_ > host_headroom_) {
      why += concat(". The host has only ", format_bytes(host_headroom_),
                    " free for this rank, which limits what can be offloaded or swapped");
    }
    fail_as_neediest(host_is_full ? INT64_MAX : budget.smallest(least) - usable_, why, least,
                     planner.smallest().outcome.peak);
  }

  /// Throws on all ranks what the rank that is `missing` the most has to say.
  [[noreturn]] void fail_as_neediest(int64_t missing, const std::string& why,
                                     const StateOption& state, int64_t activations) {
    const std::vector<int64_t> needs = mesh_.job().all_gather_object(kPrepare, missing);
    const auto neediest = std::ranges::max_element(needs) - needs.begin();
    fail<OptionError>(
        needs.size() > 1 ? concat("on rank ", neediest, ", ") : "",
        mesh_.job().all_gather_object(kPrepare, why + remedies(state, activations))[neediest]);
  }

  /// Those that would lower a part that is not negligible.
  std::string remedies(const StateOption& state, int64_t activations) const {
    const int64_t sharded = state.bytes.total() - state.bytes[Kind::kBuffers];
    const bool state_matters = sharded > std::max(activations / 4, kMiB);
    const bool activations_matter = activations > std::max(state.bytes.total() / 4, kLeastRoom);
    std::vector<std::string> ways;
    if (!config_.offload_dir) ways.emplace_back("offload_dir=");
    if (activations_matter) {
      ways.emplace_back("a smaller micro-batch");
      if (config_.activations) ways.emplace_back("leaving activations= unset");
      if (config_.given.tile_bytes) ways.emplace_back("leaving tile_bytes= unset");
    }
    if (state_matters && !blueprint_.can_offload)
      ways.emplace_back("an optimizer that can be offloaded");
    if (state_matters && config_.policy.weights == Placement::kWhole && store_.layout().ranks() > 1)
      ways.emplace_back("a higher stage");
    if (state_matters && config_.policy.optimizer == Placement::kSharded) {
      ways.emplace_back(config_.shard_group.span != config::ShardGroup::Span::kJob
                            ? "more ranks in each group of shard_within="
                            : "more ranks");
    }
    return ways.empty() ? "" : ". To need less, try " + join_words(ways, "or");
  }

  Fit adopt(const Choices& choices) {
    const size_t best = choices.best.value();
    const StateOption& state = states_[best];
    const Budget::Choice& choice = choices.each[best];
    const Simulator::Outcome& outcome = choice.plan.outcome;
    // Between dI and dW a pass would hold on to much of what the plan drops.
    const bool whole_passes = config_.pipeline.schedule == Schedule::kZeroBubble &&
                              agreed_least(-outcome.recomputed - outcome.swapped) < 0;
    if (whole_passes) executor_.stop_splitting_backward();

    TilePlan tiles{choices.divided};
    if (choices.divided > 0) {
      const tiles::Workspace& workspace = *manager_.tiler->workspace();
      tiles.tile_bytes = workspace.tile_bytes;
      tiles.stored = workspace.cache.peak_stored_bytes();
      tiles.cached =
          std::clamp<int64_t>(choice.ceiling - state.passing - outcome.peak, 0, tiles.stored);
      if (workspace.cache.has_tier())
        tiles.tier = store_.tiers().has(Location::kHost) ? Location::kHost : Location::kDisk;
    } else if (const auto nearest = std::ranges::find_if(
                   states_, [&](const StateOption& each) { return nominal_room(each) > 0; });
               nearest != states_.end() && config_.context == 1) {
      // For larger batches. Which state is chosen depends on timings, so none may be assumed.
      set_tiles(nominal_room(*nearest));
    }
    Fit fit{budget_with(choices, *choices.planners[best])
                .explain(state, choice.plan, states_.front(), tiles),
            state.bytes.by_name()};
    fit.explanation.insert(fit.explanation.find(".\n"), shortfall());
    if (whole_passes)
      fit.explanation += "\n  There is no headroom to split backward, so expect 1F1B's speed.";
    return enforce(std::move(fit), state, outcome.peak + tiles.cached, choices.other,
                   Follower(choices.planners[best], choice.limit, choice.plan),
                   choices.divided == 0 && !config_.tile_bytes, choice.ceiling);
  }

  /// Moves the state, and completes `fit`. A pass's tensors may take `ceiling`.
  Fit enforce(Fit fit, const StateOption& state, int64_t activations, int64_t other,
              std::optional<Follower> plan, bool whole, int64_t ceiling) {
    reserve_disk_space(shards_, state.locations, blueprint_.moments, kPrepare);
    if (state.locations != store_.policy().locations) params_.relocate(state.locations);
    fit.predicted["activations"] = activations;
    fit.predicted["other"] = other;
    Policy policy = store_.policy();
    policy.tiled_units_over = tiled_over_;
    fit.uncounted = other - predict_waiting_gradients(store_.layout(), policy) + state.passing / 2;
    MemoryLimits enforced = limits(ceiling);
    enforced.state_to_come = [all = state.bytes.total() + state.reserve, ledger = store_.ledger()] {
      return std::max<int64_t>(0, all - ledger->held().total());
    };
    manager_.enforce(
        std::move(plan), whole, enforced,
        concat("this batch does not fit memory=", format_bytes(*config_.memory), ", which leaves ",
               format_bytes(ceiling), " for a pass's tensors. ",
               manager_.tiler && !manager_.tiler->workspace()->cache.has_tier()
                   ? "Give offload_dir=, use"
                   : "Use",
               " a smaller batch, or pass this one as example= "
               "to learn the budget that it needs. If it is no larger than the example, "
               "the loop holds results that loss_fn does not; let go of them sooner. The "
               "gradients may be incomplete, so call zero_grad() before going on"));
    trim_heap();
    return fit;
  }

  Executor& executor_;
  const ModelSpec& model_;
  const Blueprint& blueprint_;
  const ExampleSpec& example_;
  const Config& config_ = blueprint_.config;
  ShardedParams& params_ = executor_.setting().params;
  ActivationManager& manager_ = *executor_.setting().manager;
  const Mesh& mesh_ = executor_.setting().mesh;
  Shards& shards_ = params_.shards();
  const ShardStore& store_ = shards_.store();
  /// The budget, or less if the device has less.
  int64_t usable_ =
      std::min(*config_.memory, device_headroom(store_.device(), example_.held_before));
  StepBytes step_bytes_;
  /// The size beyond which units are tiled in `states_`.
  int64_t tiled_over_ = INT64_MAX;
  std::vector<StateOption> states_;
  int64_t most_on_host_;
  int64_t host_headroom_;
  bool gave_up_ = false;
};

}  // namespace

Fit fit_budget(Executor& executor, const ModelSpec& model, const Blueprint& blueprint,
               const ExampleSpec& example, StepBytes step_bytes) {
  Fitter fitter(executor, model, blueprint, example, step_bytes);
  return model.example ? fitter.with_example() : fitter.without_example();
}

}  // namespace aliquot
