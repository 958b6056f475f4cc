#include "solver/planner.h"

#include <algorithm>
#include <array>
#include <utility>

namespace aliquot {
namespace {

// These bound the planning of any model to about a second.
constexpr int kMostPieces = 192;
constexpr int kMostPiecesInASegment = 40;
constexpr int kLevels = 256;
constexpr int kSearchSteps = 12;

/// Where segments may begin. In a long trace: one place in each stretch that makes an equal share
/// of the bytes, the one that the fewest bytes cross.
std::vector<int> choose_cuts(const Trace& trace) {
  const int count = static_cast<int>(trace.operators.size());
  const auto crossing = bytes_across_cuts(trace, count, std::vector(trace.values.size(), true));
  int64_t total = 0;
  for (const Trace::Operator& op : trace.operators) total += op.result_bytes + 1;
  std::vector<int> cuts{0};
  int64_t made = 0;
  int64_t last_stretch = -1;
  for (int cut = 1; cut < count; ++cut) {
    made += trace.operators[cut - 1].result_bytes + 1;
    const int64_t stretch = count <= kMostPieces ? cut : made / (total / kMostPieces + 1);
    if (std::exchange(last_stretch, stretch) != stretch) cuts.push_back(cut);
    if (crossing[cut] < crossing[cuts.back()]) cuts.back() = cut;
  }
  cuts.push_back(count);
  return cuts;
}

}  // namespace

Planner::Planner(Trace trace, ActivationPolicy allowed, double bandwidth, int64_t waiting)
    : trace_(std::move(trace)),
      allowed_(allowed),
      waiting_(waiting),
      simulator_(trace_, bandwidth) {
  keeping_all_.segments = {{}};
  keeping_all_.outcome = simulate(keeping_all_.segments);
}

Simulator::Outcome Planner::simulate(std::span<const PassSegment> segments) {
  Simulator::Outcome outcome = simulator_.run(segments, static_cast<int>(trace_.operators.size()));
  const int64_t others = waiting_ * outcome.carried;
  outcome.peak += others;
  for (std::vector<int64_t>* peaks : {&outcome.forward, &outcome.backward}) {
    for (int64_t& bytes : *peaks) bytes += others;
  }
  return outcome;
}

std::vector<Link> Planner::make_links(bool readers_keep) {
  std::vector<Link> links;
  const int pieces = static_cast<int>(cuts_.size()) - 1;
  constexpr std::array<ActivationPolicy, 4> kPolicies{
      {{false, false}, {false, true}, {true, false}, {true, true}}};
  for (int from = 0; from < pieces; ++from) {
    for (const ActivationPolicy policy : kPolicies) {
      if (policy.recompute > allowed_.recompute || policy.swap > allowed_.swap) continue;
      // Without recomputing, a longer segment is just several short ones.
      const int most = policy.recompute ? kMostPiecesInASegment : 1;
      for (int to = from + 1; to <= std::min(pieces, from + most); ++to) {
        const std::array<PassSegment, 1> alone{{{cuts_[from], policy}}};
        const Simulator::Outcome outcome = simulator_.run(alone, cuts_[to], readers_keep);
        if (policy.recompute && outcome.recomputed == 0) continue;
        if (policy.swap && outcome.swapped == 0) continue;
        links.push_back({from, to, policy, outcome.peak + waiting_ * outcome.carried,
                         (1 + waiting_) * outcome.carried, outcome.seconds});
      }
    }
  }
  return links;
}

std::optional<ActivationPlan> Planner::solve(const Table& table, int64_t limit) {
  const auto chain =
      quickest_chain(table.links, static_cast<int>(cuts_.size()) - 1, limit, kLevels);
  if (!chain) return std::nullopt;
  ActivationPlan plan;
  for (const Link& link : *chain) {
    if (plan.segments.empty() || link.activation_policy.recompute ||
        link.activation_policy != plan.segments.back().activation_policy) {
      plan.segments.push_back({cuts_[link.from], link.activation_policy});
    }
  }
  plan.outcome = simulate(plan.segments);
  return plan;
}

const ActivationPlan& Planner::smallest() {
  if (smallest_) return *smallest_;
  smallest_ = keeping_all_;
  if (trace_.operators.empty()) return *smallest_;
  cuts_ = choose_cuts(trace_);
  for (const bool readers_keep : {true, false}) {
    Table& table =
        tables_.emplace_back(Table{make_links(readers_keep), 2 * keeping_all_.outcome.peak + 1});
    for (int64_t too_little = -1; table.least_limit - too_little > 1 + table.least_limit / 1024;) {
      const int64_t middle = (too_little + table.least_limit) / 2;
      const std::optional<ActivationPlan> plan = solve(table, middle);
      (plan ? table.least_limit : too_little) = middle;
      if (plan && plan->outcome.peak < smallest_->outcome.peak) smallest_ = plan;
    }
  }
  return *smallest_;
}

// A link is judged alone, which is exact for a chain of layers but not for a tensor that several
// segments share. So the limit that the programme is given is searched for, and the simulation of
// the whole pass decides.
ActivationPlan Planner::within(int64_t limit) {
  if (keeping_all_.outcome.peak <= limit) return keeping_all_;
  ActivationPlan best = smallest();
  if (best.outcome.peak > limit) return best;
  for (const Table& table : tables_) {
    int64_t low = table.least_limit;
    int64_t high = std::max(2 * limit, low);
    for (int step = 0; step < kSearchSteps; ++step) {
      const int64_t middle = step == 0 ? std::max(limit, low) : (low + high) / 2;
      std::optional<ActivationPlan> plan = solve(table, middle);
      const bool fits = plan && plan->outcome.peak <= limit;
      (fits ? low : high) = middle;
      if (fits && plan->outcome.seconds < best.outcome.seconds) best = std::move(*plan);
    }
  }
  return best;
}

}  // namespace aliquot
