#include "shard/reducer.h"

#include <ATen/ops/cat.h>

#include <bit>

#include "base/codec.h"
#include "base/transformed.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

/// A clip factor below this marks a spike. Rounding leaves out about 1% of a gradient's norm, which
/// is then more than a tenth of the norm that is allowed.
constexpr double kSpikeClipFactor = 0.1;

double damping_for(const Layout& layout) {
  const auto is_fp16 = [](const Layout::Unit& unit) { return unit.format == Format::kF16; };
  if (std::ranges::none_of(layout.units(), is_fp16)) return 1;
  return 1.0 / std::bit_ceil(static_cast<unsigned>(layout.ranks()));
}

}  // namespace

std::string describe_uneven_clear(const std::string& name, int dropper, int keeper) {
  return concat("rank ", dropper, " cleared the gradient of '", name, "' but rank ", keeper,
                " kept it; gradients are summed as they are made, so all ranks must call "
                "optimizer.zero_grad() at the same points");
}

Reducer::Reducer(ShardStore& store)
    : store_(store),
      layout_(store.layout()),
      damping_(damping_for(layout_)),
      incoming_factor_(1 / (damping_ * layout_.ranks())),
      claims_(layout_.parameters().size()),
      sums_(layout_.spans().size()) {}

void Reducer::set_loss_scale(double loss_scale) {
  incoming_factor_ = 1 / (loss_scale * damping_ * layout_.ranks());
}

void Reducer::clear(const RankSet& ranks, int parameter) {
  Claims& claims = claims_[parameter];
  if (const RankSet holders = claims.holding & ranks; !holders.empty()) {
    claims.must_drop |= claims.holding;
    claims.dropped_by = holders.front();
    drop(parameter);
  }
  claims.must_drop = claims.must_drop - ranks;
  claims.unfinished = true;
}

void Reducer::before_change(int parameter) {
  if (claims_[parameter].early != Early::kCurrent) return;
  await_early_();
  claims_[parameter].early = Early::kOutdated;
}

void Reducer::all_reduce_early(const std::set<int>& parameters, std::function<void()> await) {
  for (const int parameter : parameters) claims_[parameter].early = Early::kCurrent;
  await_early_ = std::move(await);
}

std::set<int> Reducer::all_reduced_early() const {
  std::set<int> parameters;
  for (int parameter = 0; parameter < std::ssize(claims_); ++parameter) {
    if (early(parameter) != Early::kNo) parameters.insert(parameter);
  }
  return parameters;
}

void Reducer::drop(int parameter) {
  before_change(parameter);
  claims_[parameter].early = Early::kNo;
  claims_[parameter].holding = {};
  for (const int span : layout_.parameters()[parameter].spans) sums_[span] = {};
  if (std::exchange(claims_[parameter].unapplied, false)) discard_residual(parameter);
}

void Reducer::discard_residual(int parameter) {
  stale_in_scatterer_.insert(parameter);
  stale_in_replicas_.insert(parameter);
}

void Reducer::discard_residuals() {
  for (int parameter = 0; parameter < std::ssize(claims_); ++parameter) discard_residual(parameter);
}

void Reducer::reduce(std::span<const Request> requests, const std::vector<at::Tensor>& own,
                     ReduceScatterer& scatterer) {
  const auto contributions = transformed(requests, [](const Request& request) {
    return RankValue<Contribution>{request.ranks, decode<Contribution>(request.payload)};
  });
  for (const auto& [ranks, contribution] : contributions) {
    for (const int parameter : contribution.cleared) clear(ranks, parameter);
  }
  for (const int parameter : std::exchange(stale_in_scatterer_, {}))
    scatterer.clear_residuals(parameter);

  std::map<int, ReduceScatterer::Round> by_bucket;
  std::vector<RankValue<double>> factors;
  bool last = applier_ && count_ranks(requests) == layout_.ranks();
  for (const auto& [ranks, contribution] : contributions) {
    factors.push_back({ranks, contribution.factor * damping_});
    last = last && contribution.last;
    for (const int parameter : contribution.zeroed) {
      claims_[parameter].holding |= ranks;
      for (const int span : layout_.parameters()[parameter].spans) {
        if (sums_[span].state == State::kNone) sums_[span].state = State::kZero;
      }
    }
    for (size_t i = 0; i < contribution.spans.size(); ++i) {
      const Layout::Span& span = layout_.spans()[contribution.spans[i]];
      Claims& claims = claims_[span.parameter];
      const RankSet holders = ranks - claims.must_drop;
      if (holders.empty()) continue;
      before_change(span.parameter);
      // No rank may come to bring those of the experts that had no tokens.
      if (layout_.unit_of(span.parameter).of_experts) expect(span.parameter, 0);
      claims.holding |= holders;
      claims.unapplied = claims.unfinished = true;
      claims.sparse_dims = contribution.sparse_dims[i];
      ReduceScatterer::Round& round = by_bucket[span.bucket];
      round.holders[contribution.spans[i]] |= holders;
      round.sparse = round.sparse || claims.sparse_dims > 0;
      if (holders.contains(store_.rank()) && !own.empty()) round.own.push_back(own[i]);
    }
  }
  for (auto& [bucket, round] : by_bucket) {
    round.bucket = bucket;
    round.factors = factors;
    round.scale = 1 / incoming_factor_;
    reduce_bucket(std::move(round), last, scatterer);
  }
}

void Reducer::reduce_bucket(ReduceScatterer::Round round, bool last, ReduceScatterer& scatterer) {
  const std::vector<int> spans = round.spans_of(store_.rank());
  const Layout::Bucket& bucket = layout_.buckets()[round.bucket];
  Lease local;
  if (store_.policy().gradients_of(layout_.units()[bucket.unit]) == Placement::kWhole &&
      !spans.empty()) {
    local = store_.lease(StateKind::kLocal, false, round.bucket, bucket.range, Access::kRead);
    round.own = transformed(spans, [&](int span) {
      return part(local.tensor(), layout_.spans()[span].range.shifted(-bucket.range.begin));
    });
  }
  ReduceScatterer::Addends addends = scatterer.scatter(round);
  if (last) apply(round, addends);
  if (!last || !addends.empty()) store_.ensure(StateKind::kGradients, bucket.unit);
  add(std::move(addends));
}

void Reducer::apply_in_backward(Applier applier) {
  applier_ = std::move(applier);
  applied_ = store_.new_buffer(largest_slice_bytes(layout_, store_.rank()));
}

void Reducer::apply(const ReduceScatterer::Round& round, ReduceScatterer::Addends& by_span) {
  const auto type = store_.type(StateKind::kGradients, layout_.buckets()[round.bucket].unit);
  for (const auto& [span, holders] : round.holders) {
    if (sums_[span].state >= State::kNative || holders.size() < layout_.ranks()) continue;
    const int64_t size = layout_.piece(span, store_.rank()).size();
    const Values total{Slicer(applied_.tensor).take(size, type)};
    sums_[span] = {State::kNative, incoming_factor_, sum(total, by_span[span])};
    by_span.erase(span);
    spend(span, total);
  }
}

void Reducer::spend(int span, const Values& total) {
  Sum& state = sums_[span];
  TORCH_INTERNAL_ASSERT(state.state >= State::kNative && !state.spent);
  if (!state.squares) state.device_squares = sums_of_squares({{total}});
  state.spent = true;
  applier_(span, total, state.factor);
}

void Reducer::release_spent() {
  std::vector<bool> needed(layout_.units().size());
  for (int span = 0; span < std::ssize(sums_); ++span) {
    if (sums_[span].state >= State::kNative && !sums_[span].spent)
      needed[layout_.parameters()[layout_.spans()[span].parameter].unit] = true;
  }
  store_.finish_writes();
  for (int unit = 0; unit < std::ssize(needed); ++unit) {
    if (needed[unit]) continue;
    store_.release(StateKind::kGradients, unit);
    store_.release(StateKind::kGradientsLowBits, unit);
  }
}

void Reducer::add(ReduceScatterer::Addends by_span) {
  auto fetched = by_span.begin();
  auto summed = by_span.begin();
  const auto start = [&](size_t, Leases& leases) {
    const int span = fetched++->first;
    const int bucket = layout_.spans()[span].bucket;
    const int unit = layout_.buckets()[bucket].unit;
    const State state = sums_[span].state;
    const bool wide = state >= State::kNative && is_half(layout_.units()[unit].format);
    if (wide) store_.ensure(StateKind::kGradientsLowBits, unit);
    leases.push_back(store_.lease(StateKind::kGradients, wide, bucket,
                                  layout_.piece(span, store_.rank()), access_to_add(state)));
  };
  stream_leases(by_span.size(), store_.bytes_ahead(), start, [&](size_t, std::span<Leases> run) {
    for (Leases& leases : run) {
      auto& [span, addends] = *summed++;
      add_to(span, leases.front().values(), addends);
    }
  });
}

void Reducer::add_to(int span, const Values& total, std::vector<Addend>& addends) {
  Sum& state = sums_[span];
  catch_up(state);
  if (state.state >= State::kNative && !state.from_other_stages) {
    addends.insert(addends.begin(), {state.state == State::kWidened ? total : Values{total.stored},
                                     state.factor / incoming_factor_});
  }
  state = {total.low_bits.defined() ? State::kWidened : State::kNative, incoming_factor_,
           sum(total, addends)};
  if (!state.squares && store_.is_offloaded(StateKind::kGradients)) {
    state.device_squares = sums_of_squares({{total}});
  }
}

bool Reducer::add_in_place(int parameter, const std::function<void(at::Tensor, bool)>& adder) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  const Sum& before = sums_[entry.spans.front()];
  const bool adding = before.state >= State::kNative && !before.from_other_stages;
  if (adding && before.factor != incoming_factor_) return false;
  before_change(parameter);
  store_.ensure(StateKind::kGradients, entry.unit);
  adder(store_.read(StateKind::kGradients, entry.unit, entry.range), adding);
  for (const int span : entry.spans) sums_[span] = {State::kNative, incoming_factor_};
  claims_[parameter].holding = RankSet::of(0);
  claims_[parameter].sparse_dims = 0;
  return true;
}

void Reducer::expect(int parameter, int sparse_dims) {
  claims_[parameter].sparse_dims = sparse_dims;
  claims_[parameter].unapplied = true;
  if (has(parameter)) return;
  for (const int span : layout_.parameters()[parameter].spans) sums_[span] = {State::kZero};
}

bool Reducer::was_cleared_unevenly() const {
  return std::ranges::any_of(claims_, [](const Claims& each) { return !each.must_drop.empty(); });
}

void Reducer::finish_reduction(const std::vector<int>& job_ranks) {
  await_early_();
  for (int parameter = 0; parameter < std::ssize(claims_); ++parameter) {
    Claims& claims = claims_[parameter];
    if (!claims.must_drop.empty()) {
      fail(describe_uneven_clear(layout_.parameters()[parameter].name, job_ranks[claims.dropped_by],
                                 job_ranks[claims.must_drop.front()]),
           ". Unlike model.zero_grad(), that also waits for a rank that is reading them");
    }
    if (has(parameter)) claims.holding = RankSet::all(layout_.ranks());
    claims.unfinished = false;
  }
  for (int span = 0; span < std::ssize(sums_); ++span) {
    catch_up(sums_[span]);
    if (sums_[span].state != State::kZero) continue;
    const int unit = layout_.buckets()[layout_.spans()[span].bucket].unit;
    // The parameter server calls this on the worker, which does not own the local buffer.
    if (store_.policy().gradients_of(layout_.units()[unit]) == Placement::kWhole &&
        !store_.policy().served)
      store_.overlay_gradients(unit);
    store_.ensure(StateKind::kGradients, unit);
    add({{span, {}}});
  }
}

bool Reducer::has(int parameter) const {
  const auto& spans = layout_.parameters()[parameter].spans;
  return !spans.empty() && sums_[spans.front()].state != State::kNone;
}

bool Reducer::is_stored(int parameter) const {
  const auto stored = [&](int span) {
    return sums_[span].state >= State::kNative && !sums_[span].awaits_factor;
  };
  return has(parameter) && claims_[parameter].must_drop.empty() &&
         std::ranges::all_of(layout_.parameters()[parameter].spans, stored);
}

void Reducer::scale(double factor) {
  for (Sum& state : sums_) state.factor *= factor;
}

void Reducer::scale(int parameter, double factor) {
  for (const int span : layout_.parameters()[parameter].spans) sums_[span].factor *= factor;
  if (factor < kSpikeClipFactor) discard_residual(parameter);
}

void Reducer::catch_up(int parameter) {
  for (const int span : layout_.parameters()[parameter].spans) catch_up(sums_[span]);
}

void Reducer::clip(double factor) {
  scale(factor);
  if (factor < kSpikeClipFactor) discard_residuals();
}

void Reducer::scale_later(std::function<double()> factor) {
  late_factor_ = std::move(factor);
  for (Sum& state : sums_) state.awaits_factor = state.state >= State::kNative;
}

void Reducer::catch_up(Sum& sum) const {
  if (std::exchange(sum.awaits_factor, false) && sum.state >= State::kNative)
    sum.factor *= late_factor_();
}

Lease Reducer::lease_sum(int span, Access access) const {
  return store_.lease(StateKind::kGradients, sums_[span].state == State::kWidened,
                      layout_.spans()[span].bucket, layout_.piece(span, store_.rank()), access);
}

at::Tensor Reducer::squares_on_device(const std::vector<int>& spans) const {
  return sums_of_squares(transformed(spans, [&](int span) {
    return Addend{lease_sum(span).values(), sums_[span].factor};
  }));
}

std::vector<double> Reducer::squares() {
  std::vector<Sum*> unknown;
  std::vector<at::Tensor> results;
  // Sums that are on the device, whose norms are taken all at once.
  std::vector<Sum*> untaken;
  std::vector<Addend> elements;
  for (int span = 0; span < std::ssize(sums_); ++span) {
    Sum& state = sums_[span];
    if (state.state == State::kNone || state.squares) continue;
    at::Tensor there = std::exchange(state.device_squares, {});
    if (!there.defined()) {
      Lease lease = lease_sum(span);
      const Values values = lease.values();
      if (kernels_for(values.stored) != nullptr) {
        state.squares = sum(values, {{values}});
        continue;
      }
      if (!store_.is_offloaded(StateKind::kGradients)) {
        untaken.push_back(&state);
        elements.push_back({values});
        continue;
      }
      there = sums_of_squares({{values}});
    }
    unknown.push_back(&state);
    results.push_back(std::move(there));
  }
  unknown.insert(unknown.end(), untaken.begin(), untaken.end());
  if (!elements.empty()) results.push_back(sums_of_squares(elements));
  if (!results.empty()) {
    const at::Tensor all = at::cat(results).cpu();
    for (size_t i = 0; i < unknown.size(); ++i) unknown[i]->squares = all.data_ptr<double>()[i];
  }

  std::vector<double> by_parameter(claims_.size());
  for (int span = 0; span < std::ssize(sums_); ++span) {
    const Sum& state = sums_[span];
    by_parameter[layout_.spans()[span].parameter] +=
        state.squares.value_or(0) * state.factor * state.factor;
  }
  return by_parameter;
}

}  // namespace aliquot
