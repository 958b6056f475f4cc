#include "shard/copies.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

namespace aliquot {
namespace {

/// Elements of a parameter, counted from its start, and the rank of the job that owns them.
struct Owned {
  Range range;
  int rank = 0;
  int span = 0;
};

/// In order.
std::vector<Owned> owners_in(const Layout& layout, const std::vector<int>& ranks, int parameter) {
  const Layout::Parameter& entry = layout.parameters()[parameter];
  std::vector<Owned> owners;
  for (const int span : entry.spans) {
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      const Range piece = layout.piece(span, rank);
      if (!piece.empty()) owners.push_back({piece.shifted(-entry.range.begin), ranks[rank], span});
    }
  }
  std::ranges::sort(owners, {}, [](const Owned& owned) { return owned.range.begin; });
  return owners;
}

}  // namespace

Copies::Copies(Shards& shards, const std::function<Layout(int leader)>& layout_of)
    : shards_(shards) {
  const Mesh& mesh = shards.mesh();
  const int64_t most = shards.store().device().is_cpu() ? 128 * kKiB : 8 * kMiB;
  std::map<int, Layout> layouts;
  std::map<std::pair<std::vector<int>, at::ScalarType>, size_t> open;
  for (int parameter = 0; parameter < std::ssize(shards.layout().parameters()); ++parameter) {
    const Portion& portion = shards.portion(parameter);
    any_ = any_ || portion.copies.size() > 1;
    if (!portion.is_shared()) continue;
    const Layout::Parameter& entry = shards.layout().parameters()[parameter];
    std::vector<std::vector<Owned>> groups;
    groups.reserve(portion.copies.size());
    for (const int leader : portion.copies) {
      if (!layouts.contains(leader)) layouts.emplace(leader, layout_of(leader));
      groups.push_back(owners_in(layouts.at(leader), mesh.grid().data_group(leader), parameter));
    }
    std::vector<size_t> next(groups.size());
    for (Range range; range.end < entry.numel();) {
      range = {range.end, range.end + most};
      std::vector<int> ranks(groups.size());
      int span = -1;
      for (size_t group = 0; group < groups.size(); ++group) {
        if (groups[group][next[group]].range.end == range.begin) ++next[group];
        const Owned& owned = groups[group][next[group]];
        range.end = std::min(range.end, owned.range.end);
        ranks[group] = owned.rank;
        if (owned.rank == mesh.world().rank()) span = owned.span;
      }
      if (span < 0) continue;
      const at::ScalarType type = exact_type(static_cast<at::ScalarType>(entry.type));
      const auto [place, fresh] = open.try_emplace({ranks, type});
      if (fresh || batches_[place->second].size + range.size() > most) {
        place->second = batches_.size();
        batches_.push_back({concat("the gradient of ", parameter, " from ", range.begin), ranks});
      }
      Batch& batch = batches_[place->second];
      batch.runs.push_back({parameter, span, range.shifted(entry.range.begin)});
      batch.size += range.size();
    }
  }
}

/// Gives those of this rank's parameters that have a gradient in some group.
std::map<int, Copies::Stored> Copies::agree(const Assembly& assembly, bool changed,
                                            const std::string& call) {
  struct Report {
    bool changed = false;
    std::vector<Stored> gradients = {};

    auto fields() { return std::tie(changed, gradients); }
  } own{changed};
  const Reducer& reducer = shards_.reducer();
  const auto& parameters = shards_.layout().parameters();
  for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
    if (shards_.channel().rank() != 0) break;
    if (!shards_.portion(parameter).is_shared() || !reducer.has(parameter)) continue;
    const Reducer::Sum& sum = reducer.sum_of(parameters[parameter].spans.front());
    own.gradients.push_back({parameter, sum.state == Reducer::State::kWide,
                             reducer.sparse_dims(parameter), std::abs(sum.factor)});
  }
  const std::vector<Report> all = shards_.meet(assembly, call, own);
  std::map<int, Stored> totals;
  if (std::ranges::none_of(all, &Report::changed)) return totals;
  for (size_t place = 0; place < all.size(); ++place) {
    for (const Stored& stored : all[place].gradients) {
      const Portion& portion = shards_.portion(stored.parameter);
      if (!portion.held || std::ranges::count(portion.copies, assembly.ranks()[place]) == 0)
        continue;
      Stored& total = totals.try_emplace(stored.parameter, stored).first->second;
      total.wide = total.wide || stored.wide;
      total.sparse_dims = std::min(total.sparse_dims, stored.sparse_dims);
      // The stored numbers then keep the loss scale, without which fp16 would lose them.
      total.factor = std::max(total.factor, stored.factor);
    }
  }
  for (auto& [parameter, total] : totals) total.factor = total.factor > 0 ? total.factor : 1;
  return totals;
}

/// This rank's terms, in the scale in which the totals are stored.
at::Tensor Copies::pack(const std::vector<Run>& runs, const std::map<int, Stored>& totals) {
  const Store& store = shards_.store();
  const Layout& layout = store.layout();
  int64_t size = 0;
  for (const Run& run : runs) size += run.range.size();
  const auto type = static_cast<at::ScalarType>(layout.parameters()[runs.front().parameter].type);
  at::Tensor packed = at::empty({size}, at::TensorOptions(exact_type(type)).device(store.device()));
  Range place;
  for (const Run& run : runs) {
    place = {place.end, place.end + run.range.size()};
    const Reducer::Sum& state = shards_.reducer().sum_of(run.span);
    if (state.borrowed) {
      sum({part(packed, place)}, {});
      continue;
    }
    const bool averaged = shards_.portion(run.parameter).split.is_whole();
    const double divisor =
        totals.at(run.parameter).factor * (averaged ? shards_.mesh().grid().tensor : 1);
    Lease lease = store.lease(Plane::kGradients, state.state == Reducer::State::kWide,
                              layout.spans()[run.span].bucket, run.range, Access::kRead);
    sum({part(packed, place)}, {{lease.values(), state.factor / divisor}});
  }
  return packed;
}

void Copies::exchange(const Batch& batch, const std::map<int, Stored>& totals,
                      std::map<int, std::optional<double>>& squares) {
  std::vector<Run> runs = batch.runs;
  std::erase_if(runs, [&](const Run& run) { return !totals.contains(run.parameter); });
  if (runs.empty()) return;
  const Store& store = shards_.store();
  Courier& courier = shards_.mesh().courier();
  const int me = shards_.mesh().world().rank();
  const at::Tensor own = pack(runs, totals);
  const Ledger::Entry counted = store.ledger()->record(
      Kind::kBuffers, static_cast<int64_t>(own.nbytes() * batch.ranks.size()));
  for (const int rank : batch.ranks) {
    if (rank != me) courier.send(rank, concat(batch.key, " at ", me), {{}, {own}});
  }
  const std::string what = concat("the other copies' gradients of '",
                                  store.layout().parameters()[runs.front().parameter].name, "'");
  std::vector<at::Tensor> terms;
  terms.reserve(batch.ranks.size());
  for (const int rank : batch.ranks) {
    terms.push_back(
        rank == me ? own : courier.receive(concat(batch.key, " at ", rank), what).tensors.at(0));
  }
  const Grid& grid = shards_.mesh().grid();
  for (size_t i = 1; i < terms.size(); ++i) {
    if (grid.place(batch.ranks[i]).position != grid.place(batch.ranks[i - 1]).position) continue;
    const at::Tensor norms =
        at::stack({(terms[i] - terms[i - 1]).norm(), terms[i].norm()}).to(at::kDouble).square();
    drift_ = drift_.defined() ? drift_ + norms : norms;
  }
  Range place;
  std::vector<Addend> addends(terms.size());
  for (const Run& run : runs) {
    place = {place.end, place.end + run.range.size()};
    for (size_t i = 0; i < terms.size(); ++i) addends[i] = {{part(terms[i], place)}};
    Lease lease = store.lease(Plane::kGradients, totals.at(run.parameter).wide,
                              store.layout().spans()[run.span].bucket, run.range, Access::kWrite);
    const std::optional<double> of_run = sum(lease.values(), addends);
    std::optional<double>& of_span = squares.at(run.span);
    of_span = of_span && of_run ? std::optional(*of_span + *of_run) : std::nullopt;
  }
}

/// Kernels need not be deterministic, but tensor-parallel ranks that made the same pass have nearly
/// the same gradients for what they all hold.
void Copies::require_little_drift() {
  constexpr double kMostDrift = 0.02;
  const at::Tensor drift = std::exchange(drift_, {});
  if (!drift.defined() || !((drift[0] / drift[1]).item<double>() > kMostDrift * kMostDrift) ||
      !drift.isfinite().all().item<bool>()) {
    return;
  }
  const std::string cause =
      "the tensor-parallel ranks have not made the same pass, as their gradients differ. Give the "
      "ranks of one aliquot.layout(model).data_rank the same batches, and the same seeds for "
      "Python's and NumPy's random numbers";
  shards_.mesh().world().sequencer().abandon(cause);
  fail(cause);
}

void Copies::combine(const Assembly& assembly, bool changed, const std::string& call,
                     const std::function<void()>& settle) {
  if (!any_) return;
  const std::map<int, Stored> totals = agree(assembly, changed, call);
  Reducer& reducer = shards_.reducer();
  const auto& parameters = shards_.layout().parameters();
  bool lacking = false;
  std::map<int, std::optional<double>> squares;
  for (const auto& [parameter, total] : totals) {
    lacking = lacking || !reducer.has(parameter);
    reducer.expect(parameter, total.sparse_dims);
    if (total.wide) shards_.store().ensure(Plane::kGradientsRest, parameters[parameter].unit);
    for (const int span : parameters[parameter].spans) squares[span] = 0;
  }
  if (lacking) settle();

  const Stopwatch watch(shards_.times().reduce);
  for (const Batch& batch : batches_) exchange(batch, totals, squares);
  require_little_drift();
  const Mesh& mesh = shards_.mesh();
  for (const auto& [parameter, total] : totals) {
    const int first_position =
        mesh.grid().place(shards_.portion(parameter).copies.front()).position;
    for (const int span : parameters[parameter].spans) {
      reducer.replace(span, {.state = total.wide ? Reducer::State::kWide : Reducer::State::kNarrow,
                             .factor = total.factor,
                             .squares = squares.at(span),
                             .borrowed = mesh.place().position != first_position});
    }
  }
  mesh.courier().flush(call);
}

}  // namespace aliquot
