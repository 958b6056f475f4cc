#include "shard/replica_gradients.h"

#include <ATen/ops/stack.h>

namespace aliquot {
namespace {

/// Adds two squared norms to `drift`: of the differences between tensor ranks' terms, and of those.
void measure_drift(const Grid& grid, const std::vector<int>& ranks,
                   const std::vector<at::Tensor>& terms, at::Tensor& drift) {
  for (size_t i = 1; i < terms.size(); ++i) {
    // Tensor-parallel ranks' terms are neighbours.
    if (grid.place(ranks[i]).tensor <= grid.place(ranks[i - 1]).tensor) continue;
    if (!terms[i].defined() || !terms[i - 1].defined()) continue;
    const at::Tensor norms =
        at::stack({(terms[i] - terms[i - 1]).norm(), terms[i].norm()}).to(at::kDouble).square();
    drift = drift.defined() ? drift + norms : norms;
  }
}

}  // namespace

// Kernels need not be deterministic, but tensor-parallel ranks that made the same pass have nearly
// the same gradients for what they all hold.
void ReplicaGradients::require_little_drift() {
  constexpr double kMostDrift = 0.02;
  const std::optional<AsyncRead> drift = std::exchange(drift_, std::nullopt);
  if (!drift) return;
  const auto* squares = drift->get().const_data_ptr<double>();
  if (!std::isfinite(squares[0] + squares[1]) ||
      !(squares[0] / squares[1] > kMostDrift * kMostDrift))
    return;
  const std::string cause =
      "the tensor-parallel ranks have not made the same pass, as their gradients differ. Give the "
      "ranks of one aliquot.layout(model).data_rank the same batches, and the same seeds for "
      "Python's and NumPy's random numbers";
  shards_.mesh().world().sequencer().abandon(cause);
  fail(cause);
}

ReplicaGradients::Totals ReplicaGradients::agree_on_totals(const Communicator& subgroup,
                                                           bool changed, const std::string& call,
                                                           const std::set<int>* only) const {
  using enum Reducer::Early;
  struct Report {
    bool changed = false;
    std::vector<Stored> gradients = {};

    auto fields() { return std::tie(changed, gradients); }
  } own{changed};
  const Reducer& reducer = shards_.reducer();
  const auto& parameters = shards_.layout().parameters();
  for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
    if (!shards_.local_shard(parameter).is_shared() || !reducer.has(parameter)) continue;
    const Reducer::Sum& sum = reducer.sum_of(parameters[parameter].spans.front());
    if (sum.spent || (only != nullptr && !only->contains(parameter))) continue;
    own.gradients.push_back({parameter, sum.state == Reducer::State::kWidened,
                             reducer.sparse_dims(parameter), std::abs(sum.factor),
                             reducer.early(parameter)});
  }
  const auto all = shards_.all_gather_distinct(subgroup, call, own);
  Totals totals;
  if (std::ranges::none_of(all, [](auto& each) { return each.value.changed; })) return totals;
  std::map<int, RankSet> with_early;
  for (const RankValue<Report>& report : all) {
    const auto reports = [&](int leader) {
      return report.ranks.contains(subgroup.rank_of(leader));
    };
    for (const Stored& stored : report.value.gradients) {
      const LocalShard& local_shard = shards_.local_shard(stored.parameter);
      if (!local_shard.held || std::ranges::none_of(local_shard.step_leaders, reports)) continue;
      if (stored.early != kNo) with_early[stored.parameter] |= report.ranks;
      Stored& total = totals.try_emplace(stored.parameter, stored).first->second;
      total.wide = total.wide || stored.wide;
      total.sparse_dims = std::min(total.sparse_dims, stored.sparse_dims);
      // The stored elements then keep the loss scale, without which fp16 would lose them.
      total.factor = std::max(total.factor, stored.factor);
      total.early = std::max(total.early, stored.early);
    }
  }
  for (const auto& [parameter, ranks] : with_early) {
    if (const RankSet without = RankSet::all(subgroup.size()) - ranks; !without.empty())
      fail(describe_uneven_clear(parameters[parameter].name, without.front(), ranks.front()));
    if (totals.at(parameter).early == kCurrent) totals.erase(parameter);
  }
  for (auto& [parameter, total] : totals) total.factor = total.factor > 0 ? total.factor : 1;
  return totals;
}

Replicas::Terms ReplicaGradients::take_over(const Totals& totals) {
  Reducer& reducer = shards_.reducer();
  const Grid& grid = shards_.mesh().grid();
  std::map<int, Reducer::Sum> own;
  for (const auto& [parameter, total] : totals) {
    const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
    if (total.wide) shards_.store().ensure(StateKind::kGradientsLowBits, entry.unit);
    const auto first = grid.place(shards_.local_shard(parameter).step_leaders.front());
    for (const int span : entry.spans) {
      own[span] = reducer.sum_of(span);
      reducer.replace(
          span, {.state = total.wide ? Reducer::State::kWidened : Reducer::State::kNative,
                 .factor = total.factor,
                 .from_other_stages = shards_.mesh().place().pipeline_rank != first.pipeline_rank});
    }
  }
  replicas_.clear_residuals(reducer.take_stale_residuals());

  const double share = grid.local_sgd ? 1 : replicas_.share();
  // This rank's term, in the scale in which the total is stored.
  const auto read = [=, this, &grid](const Replicas::Run& run, const at::Tensor& term) {
    const Reducer::Sum& state = own.at(run.span);
    if (state.from_other_stages) {
      sum({term}, {});
      return;
    }
    const bool averaged = shards_.local_shard(run.parameter).split.is_whole();
    const double divisor = totals.at(run.parameter).factor * (averaged ? grid.tensor : 1);
    const bool wide = state.state == Reducer::State::kWidened;
    Lease lease = shards_.store().lease(StateKind::kGradients, wide, run, Access::kRead);
    sum({term}, {{lease.values(), state.factor * share / divisor}});
  };
  const auto write = [=, this](const Replicas::Run& run, const std::vector<Addend>& addends) {
    const bool wide = totals.at(run.parameter).wide;
    sum(shards_.store().lease(StateKind::kGradients, wide, run, Access::kWrite).values(), addends);
  };
  const auto scale = [=](int parameter) {
    const Stored& total = totals.at(parameter);
    return total.sparse_dims > 0 ? std::nullopt : std::optional(1 / total.factor);
  };
  return {.what = "gradients",
          .wanted = [=](int parameter) { return totals.contains(parameter); },
          .read = read,
          .write = write,
          .gradient_scale = scale};
}

void ReplicaGradients::combine(const Communicator& subgroup, bool changed, const std::string& call,
                               const std::function<void()>& finish_reduction,
                               const std::set<int>* only) {
  const Totals totals = agree_on_totals(subgroup, changed, call, only);
  Reducer& reducer = shards_.reducer();
  reducer.forget_early();
  bool lacking = false;
  for (const auto& [parameter, total] : totals) {
    lacking = lacking || !reducer.has(parameter);
    reducer.expect(parameter, total.sparse_dims);
  }
  if (lacking) finish_reduction();

  const Stopwatch watch(shards_.times().reduce);
  Replicas::Terms terms = take_over(totals);
  at::Tensor drift;
  terms.inspect = [&](auto& ranks, auto& values) {
    measure_drift(shards_.mesh().grid(), ranks, values, drift);
  };
  replicas_.sum(terms);
  require_little_drift();
  if (drift.defined()) drift_.emplace(drift);
  if (shards_.store().device().is_cpu()) require_little_drift();
}

std::optional<std::set<int>> ReplicaGradients::find_common(const std::set<int>& own,
                                                           const std::string& call) const {
  // So that the shard group's rounds go on without this rank meanwhile.
  shards_.communicator().sequencer().enqueue({RequestKind::kOptionalSyncPoint, 0, call});
  const auto all =
      shards_.mesh().world().all_gather_distinct(call, own, RequestKind::kYieldingSyncPoint);
  if (all.empty()) return std::nullopt;
  std::set<int> common = own;
  for (const RankValue<std::set<int>>& theirs : all)
    std::erase_if(common, [&](int each) { return !theirs.value.contains(each); });
  return common;
}

void ReplicaGradients::start_early(const std::set<int>& parameters, const std::string& call) {
  const Stopwatch watch(shards_.times().reduce);
  const auto beside = background_.enter(call);
  Reducer& reducer = shards_.reducer();
  // Only after this is every round over.
  const Axis& job = shards_.mesh().job();
  shards_.barrier(job, call);
  std::set<int> stored = parameters;
  std::erase_if(stored, [&](int each) { return !reducer.is_stored(each); });
  if (shards_.all_gather_distinct(job, call, stored).size() > 1) return;
  const Totals totals = agree_on_totals(job, true, call, &stored);
  for (const auto& [parameter, total] : totals) reducer.expect(parameter, total.sparse_dims);
  reducer.all_reduce_early(
      stored, background_.start([this, terms = take_over(totals)] { replicas_.sum(terms); }, call));
}

}  // namespace aliquot
