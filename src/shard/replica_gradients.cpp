#include "shard/replica_gradients.h"

#include <ATen/ops/stack.h>

namespace aliquot {
namespace {

/// How a parameter's gradient is stored, in one group or, once combined, in all.
struct StoredGradient {
  int parameter = 0;
  bool wide = false;
  int sparse_dims = 0;
  double factor = 0;
};

/// Gives those of this rank's parameters that have a gradient in some group.
std::map<int, StoredGradient> agree_on_totals(Shards& shards, const Communicator& subgroup,
                                              bool changed, const std::string& call,
                                              const std::set<int>* only) {
  struct Report {
    bool changed = false;
    std::vector<StoredGradient> gradients = {};

    auto fields() { return std::tie(changed, gradients); }
  } own{changed};
  const Reducer& reducer = shards.reducer();
  const auto& parameters = shards.layout().parameters();
  for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
    if (!shards.local_shard(parameter).is_shared() || !reducer.has(parameter)) continue;
    const Reducer::Sum& sum = reducer.sum_of(parameters[parameter].spans.front());
    if (sum.spent || (only != nullptr && !only->contains(parameter))) continue;
    own.gradients.push_back({parameter, sum.state == Reducer::State::kWidened,
                             reducer.sparse_dims(parameter), std::abs(sum.factor)});
  }
  const auto all = shards.all_gather_distinct(subgroup, call, own);
  std::map<int, StoredGradient> totals;
  if (std::ranges::none_of(all, [](auto& each) { return each.value.changed; })) return totals;
  for (const RankValue<Report>& report : all) {
    const auto reports = [&](int leader) {
      return report.ranks.contains(subgroup.rank_of(leader));
    };
    for (const StoredGradient& stored : report.value.gradients) {
      const LocalShard& local_shard = shards.local_shard(stored.parameter);
      if (!local_shard.held || std::ranges::none_of(local_shard.step_leaders, reports)) continue;
      StoredGradient& total = totals.try_emplace(stored.parameter, stored).first->second;
      total.wide = total.wide || stored.wide;
      total.sparse_dims = std::min(total.sparse_dims, stored.sparse_dims);
      // The stored elements then keep the loss scale, without which fp16 would lose them.
      total.factor = std::max(total.factor, stored.factor);
    }
  }
  for (auto& [parameter, total] : totals) total.factor = total.factor > 0 ? total.factor : 1;
  return totals;
}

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

void ReplicaGradients::combine(const Communicator& subgroup, bool changed, const std::string& call,
                               const std::function<void()>& finish_reduction,
                               const std::set<int>* only) {
  const auto totals = agree_on_totals(shards_, subgroup, changed, call, only);
  Reducer& reducer = shards_.reducer();
  const auto& parameters = shards_.layout().parameters();
  bool lacking = false;
  std::map<int, std::optional<double>> squares;
  for (const auto& [parameter, total] : totals) {
    lacking = lacking || !reducer.has(parameter);
    reducer.expect(parameter, total.sparse_dims);
    if (total.wide)
      shards_.store().ensure(StateKind::kGradientsLowBits, parameters[parameter].unit);
    for (const int span : parameters[parameter].spans) squares[span] = 0;
  }
  if (lacking) finish_reduction();
  replicas_.clear_residuals(reducer.take_stale_residuals());

  const Stopwatch watch(shards_.times().reduce);
  const Mesh& mesh = shards_.mesh();
  const double share = mesh.grid().local_sgd ? 1 : replicas_.share();
  // This rank's term, in the scale in which the total is stored.
  const auto read = [&](const Replicas::Run& run, const at::Tensor& term) {
    const Reducer::Sum& state = reducer.sum_of(run.span);
    if (state.from_other_stages) {
      sum({term}, {});
      return;
    }
    const bool averaged = shards_.local_shard(run.parameter).split.is_whole();
    const double divisor = totals.at(run.parameter).factor * (averaged ? mesh.grid().tensor : 1);
    const bool wide = state.state == Reducer::State::kWidened;
    Lease lease = shards_.store().lease(StateKind::kGradients, wide, run, Access::kRead);
    sum({term}, {{lease.values(), state.factor * share / divisor}});
  };
  const auto write = [&](const Replicas::Run& run, const std::vector<Addend>& addends) {
    const bool wide = totals.at(run.parameter).wide;
    Lease lease = shards_.store().lease(StateKind::kGradients, wide, run, Access::kWrite);
    const std::optional<double> of_run = sum(lease.values(), addends);
    std::optional<double>& of_span = squares.at(run.span);
    of_span = of_span && of_run ? std::optional(*of_span + *of_run) : std::nullopt;
  };
  const auto scale = [&](int parameter) {
    const StoredGradient& total = totals.at(parameter);
    return total.sparse_dims > 0 ? std::nullopt : std::optional(1 / total.factor);
  };
  at::Tensor drift;
  const auto inspect = [&](auto& ranks, auto& terms) {
    measure_drift(mesh.grid(), ranks, terms, drift);
  };
  replicas_.sum({.what = "gradients",
                 .wanted = [&](int parameter) { return totals.contains(parameter); },
                 .read = read,
                 .write = write,
                 .inspect = inspect,
                 .gradient_scale = scale});
  require_little_drift();
  if (drift.defined()) drift_.emplace(drift);
  if (shards_.store().device().is_cpu()) require_little_drift();
  for (const auto& [parameter, total] : totals) {
    const auto first = mesh.grid().place(shards_.local_shard(parameter).step_leaders.front());
    for (const int span : parameters[parameter].spans) {
      reducer.replace(span,
                      {.state = total.wide ? Reducer::State::kWidened : Reducer::State::kNative,
                       .factor = total.factor,
                       .squares = squares.at(span),
                       .from_other_stages = mesh.place().pipeline_rank != first.pipeline_rank});
    }
  }
}

}  // namespace aliquot
