#include "solver/budget.h"

#include <cmath>
#include <iomanip>

#include "base/error.h"
#include "io/swap_file.h"

namespace aliquot {
namespace {

constexpr double kLastResortSeconds = 1e6;

std::string where_state_is(const Locations& at) {
  std::vector<std::string> places;
  for (const Location location : {Location::kHost, Location::kDisk}) {
    std::vector<std::string> kinds;
    if (at.weights == location) kinds.emplace_back("weights");
    if (at.gradients == location) kinds.emplace_back("gradients");
    if (at.optimizer == location) kinds.emplace_back("optimizer state");
    if (kinds.empty()) continue;
    places.push_back(join_words(kinds, "and") +
                     (location == Location::kHost ? " on the host" : " on the disk"));
  }
  return join_words(places, "and");
}

std::string describe(const TilePlan& tiles) {
  const std::string text =
      concat("\n  tiles: ", counted(tiles.operators, "operator"), " on tensors over ",
             format_bytes(tiles.tile_bytes), tiles.operators == 1 ? " is" : " are",
             " divided, and up to ", format_bytes(tiles.stored), " is stored");
  if (tiles.cached >= tiles.stored) return text + " in memory";
  return text + "; what memory has no room for " +
         (tiles.tier == Location::kDevice ? "is computed again, which offload_dir= would spare"
          : tiles.tier == Location::kHost ? "waits on the host"
                                          : "waits on the disk");
}

std::string where_peak_is(const Trace& trace, const Simulator::Outcome& outcome) {
  const auto [op, backward] = outcome.peak_moment();
  return (backward ? "the backward of " : "") + trace.operators.at(op).name;
}

}  // namespace

StateOption state_option(const Layout& layout, const Policy& policy, int rank,
                         const StepPrediction& step, bool swapping, bool unfused) {
  StateOption option{.locations = policy.locations, .bytes = step.device};
  option.offloaded = step.host.total() + step.disk.total();

  // The traced pass had each gradient for as long as it takes to make it.
  const int64_t waiting = predict_waiting_gradients(layout, policy);
  option.passing = std::min(waiting, gradient_budget(layout));
  option.reserve = option.passing / 2;
  option.bytes[Kind::kBuffers] += option.passing - option.reserve - waiting;
  if (swapping && policy.locations.farthest() != Location::kDisk)
    option.bytes[Kind::kBuffers] += SwapFile::kMemoryBytes;
  if (policy.locations.gradients == Location::kDevice) {
    option.reserve += predict_state(layout, policy, rank, 0, 2).total() -
                      predict_state(layout, policy, rank, 0, 1).total();
  }
  // Whole copies of the weights and gradients, and as much again as a moment for its own use.
  if (unfused && policy.locations.optimizer == Location::kDevice)
    option.bytes[Kind::kBuffers] += predict_state(layout, policy, rank, 3)[Kind::kOptimizer];
  return option;
}

int64_t Budget::headroom(const StateOption& state) const {
  return bytes_ - margin_of(bytes_) - other_ - state.bytes.total() - state.reserve;
}

bool Budget::has_headroom_for_outputs(const StateOption& state, const ActivationPlan& plan) const {
  return plan.outcome.peak + outputs_ <= headroom(state);
}

Budget::Choice Budget::choose(const StateOption& state) const {
  Choice choice{.limit = headroom(state) - 2 * outputs_,
                .ceiling = headroom(state) + state.passing + margin_of(bytes_) / 2};
  choice.plan = planner_.within(choice.limit);
  const Simulator::Outcome& outcome = choice.plan.outcome;
  choice.seconds = outcome.peak <= headroom(state) ? state.seconds + outcome.seconds : HUGE_VAL;
  if (!has_headroom_for_outputs(state, choice.plan)) choice.seconds += kLastResortSeconds;
  return choice;
}

int64_t Budget::predicted_peak(const StateOption& state, const ActivationPlan& plan) const {
  return other_ + state.bytes.total() + plan.outcome.peak;
}

int64_t Budget::smallest(const StateOption& state) const {
  return covering(predicted_peak(state, planner_.smallest()) + state.reserve + outputs_);
}

std::string Budget::describe_state(const StateOption& state) {
  std::string text = concat("\n  model state: ", format_bytes(state.bytes.total()));
  if (state.offloaded == 0) return text;
  return concat(text, "; ", format_bytes(state.offloaded), " more is ",
                where_state_is(state.locations));
}

std::string Budget::explain(const StateOption& state, const ActivationPlan& plan,
                            const StateOption& nearest, const TilePlan& tiles) const {
  const Simulator::Outcome& outcome = plan.outcome;
  std::string text = concat("memory=", format_bytes(bytes_), ": the peak should be ",
                            format_bytes(predicted_peak(state, plan) + tiles.cached),
                            ".\n  activations: ", format_bytes(outcome.peak), " in ",
                            where_peak_is(planner_.trace(), outcome));
  if (outcome.recomputed + outcome.swapped == 0) {
    text += "; all are kept";
  } else {
    text += concat("; keeping all would take ", format_bytes(planner_.keeping_all().outcome.peak),
                   ", so ");
    std::vector<std::string> means;
    if (outcome.recomputed > 0)
      means.push_back(format_bytes(outcome.recomputed) + " is recomputed");
    if (outcome.swapped > 0) means.push_back(format_bytes(outcome.swapped) + " is swapped out");
    text += join_words(means, "and");
  }
  if (tiles.operators > 0) text += describe(tiles);
  text += describe_state(state);
  if (state.offloaded > 0) {
    text += state.locations == nearest.locations ? ", as asked"
            : choose(nearest).seconds >= kLastResortSeconds
                ? ", as it would not fit"
                : ", which is quicker than making room for it";
  }
  text += concat("\n  libraries and the rest: ", format_bytes(other_));
  if (const double added = state.seconds + outcome.seconds; added > 0) {
    text += concat("\n  This adds about ", std::fixed, std::setprecision(2), added,
                   " s to a step; the example took ", planner_.trace().seconds, " s.");
  }
  if (!has_headroom_for_outputs(state, plan)) {
    text +=
        concat("\n  There is no room to hold the model's outputs (", format_bytes(outputs_),
               ") through backward: keep only the loss, or give ", smallest(state) / kMiB, " MiB.");
  }
  return text;
}

std::string Budget::explain_refusal(const StateOption& state) const {
  const Simulator::Outcome& outcome = planner_.smallest().outcome;
  std::vector<std::pair<int64_t, std::string>> parts{
      {outcome.peak + outputs_,
       "activations (in " + where_peak_is(planner_.trace(), outcome) +
           planner_.trace().operators.at(outcome.peak_moment().first).place + ")"},
      {state.bytes.total() + state.reserve, "model state"},
      {other_, "libraries and the rest"}};
  std::sort(parts.rbegin(), parts.rend());
  return concat("this model and example do not fit the budget; the smallest that would do is ",
                smallest(state) / kMiB, " MiB, and memory is ", format_bytes(bytes_),
                ". The main cost is ", parts[0].second, " at ", format_bytes(parts[0].first),
                "; then ", parts[1].second, " at ", format_bytes(parts[1].first), ", and ",
                parts[2].second, " at ", format_bytes(parts[2].first));
}

}  // namespace aliquot
