#include "shard/replicas.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <numeric>

#include "shard/eight_bits.h"

namespace aliquot {
namespace {

/// Elements of a parameter, counted from its start, and the job rank that owns them.
struct Owned {
  Range range;
  int rank = 0;
  int span = 0;
};

/// In the order of the elements.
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

/// The same on all ranks. Between CPUs each batch costs round trips, and several are held at once.
int64_t batch_elements(const Shards& shards) {
  if (!shards.mesh().device().is_cpu()) return 8 * kMiB;
  int64_t total = 0;
  for (int parameter = 0; parameter < std::ssize(shards.layout().parameters()); ++parameter)
    total += c10::multiply_integers(shards.local_shard(parameter).whole_shape);
  const int64_t steps = shards.mesh().grid().shard_groups.empty() ? 1 : total / (4 * kMiB);
  return 128 * kKiB * std::clamp<int64_t>(steps, 1, 4);
}

}  // namespace

Replicas::Replicas(Shards& shards, const std::function<Layout(int leader)>& layout_of)
    : shards_(shards) {
  add_batches(false, layout_of);
  if (grid_.local_sgd) add_batches(true, layout_of);
  allocate_residuals();
}

void Replicas::add_batches(bool averages, const std::function<Layout(int leader)>& layout_of) {
  const Grid::Place place = shards_.mesh().place();
  const std::vector<int> replicate_group = grid_.leaders(place.pipeline_rank, place.tensor);
  const int64_t most = batch_elements(shards_);
  std::map<int, std::pair<Layout, std::vector<int>>> by_leader;
  struct Series {
    size_t open = 0;
    size_t batches = 0;
  };
  std::map<std::tuple<std::vector<int>, int, bool, int>, Series> all_series;
  for (int parameter = 0; parameter < std::ssize(shards_.layout().parameters()); ++parameter) {
    const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
    const auto& leaders = averages ? replicate_group : shards_.local_shard(parameter).step_leaders;
    any_ = any_ || (!averages && leaders.size() > 1);
    if (entry.numel() == 0 || leaders.size() < 2) continue;
    const auto groups = transformed(leaders, [&](int leader) {
      if (!by_leader.contains(leader))
        by_leader.try_emplace(leader, layout_of(leader), grid_.data_group(leader));
      return owners_in(by_leader.at(leader).first, by_leader.at(leader).second, parameter);
    });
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
        if (owned.rank == me_) span = owned.span;
      }
      if (span < 0) continue;
      const bool compressible = is_compressible(parameter, ranks);
      const bool native = !compressible && is_replicate_axis(ranks);
      // The order of NCCL's sum depends on an element's place in the tensor, which must not depend
      // on which parameters are summed together.
      Series& series = all_series[{ranks, entry.type, compressible, native ? parameter : -1}];
      if (series.batches == 0 || batches_[series.open].size + range.size() > most) {
        const int root = ranks.size() > 2 ? ranks[series.batches % ranks.size()] : -1;
        series = {batches_.size(), series.batches + 1};
        const std::string key = concat("parameter ", parameter, " from ", range.begin);
        batches_.push_back({key, ranks, root, averages, compressible, native});
      }
      Batch& batch = batches_[series.open];
      batch.runs.push_back({{span, range.shifted(entry.range.begin), range}, parameter});
      batch.size += range.size();
    }
  }
}

bool Replicas::is_compressible(int parameter, const std::vector<int>& ranks) const {
  const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
  const Hosts& hosts = shards_.mesh().world().hosts();
  const std::vector<int>& groups = grid_.shard_groups;
  return shards_.store().policy().compress_gradients && entry.trainable &&
         suits_eight_bits(entry) && !groups.empty() && !grid_.local_sgd &&
         std::ranges::any_of(ranks, [&](int rank) { return groups[rank] != groups[me_]; }) &&
         std::ranges::any_of(ranks, [&](int rank) { return !hosts.together(rank, me_); });
}

bool Replicas::is_replicate_axis(std::vector<int> ranks) const {
  const Axis* axis = shards_.mesh().find(Dims::kReplicate);
  std::ranges::sort(ranks);
  return axis != nullptr && ranks.size() > 2 && ranks == axis->job_ranks();
}

bool Replicas::rounds_term_of(const Batch& batch, int rank) const {
  return batch.root < 0 || !shards_.mesh().world().hosts().together(rank, batch.root);
}

void Replicas::allocate_residuals() {
  const auto quantizes = [&](const Batch& batch) {
    return batch.compressible && (batch.root == me_ || rounds_term_of(batch, me_));
  };
  int64_t size = 0;
  for (const Batch& batch : batches_) size += quantizes(batch) ? batch.size : 0;
  residuals_ = shards_.store().new_buffer(size, at::kBFloat16);
  Slicer all(residuals_.tensor);
  for (Batch& batch : batches_) {
    if (!quantizes(batch)) continue;
    for (Run& run : batch.runs) run.residual = all.take(run.range.size());
  }
}

void Replicas::clear_residuals(const std::set<int>& parameters) {
  for (const Batch& batch : batches_) {
    for (const Run& run : batch.runs) {
      if (run.residual.defined() && parameters.contains(run.parameter)) run.residual.zero_();
    }
  }
}

double Replicas::share() const {
  return static_cast<double>(shards_.communicator().size()) /
         grid_.data_ranks(shards_.mesh().place().pipeline_rank);
}

at::ScalarType Replicas::type_of(const Batch& batch) const {
  const int parameter = batch.runs.front().parameter;
  const auto type = static_cast<at::ScalarType>(shards_.layout().parameters()[parameter].type);
  return grid_.shard_groups.empty() || grid_.local_sgd || batch.native ? exact_type(type) : type;
}

int64_t Replicas::bytes_of(const Batch& batch) const {
  const size_t terms = batch.root == me_ && !batch.native ? batch.ranks.size() : 2;
  // Two bytes an element cover a term's 8-bit form with its scales.
  const size_t width = c10::elementSize(type_of(batch)) + (batch.compressible ? 2 : 0);
  return batch.size * static_cast<int64_t>(terms * width);
}

// Under HSDP the whole model passes, and the link must not wait for the sums. But an accelerator's
// launches must be in one order on all ranks, whichever batches each has.
int64_t Replicas::phase_lead() const {
  return grid_.shard_groups.empty() || !shards_.store().device().is_cpu() ? 0 : 2;
}

int64_t Replicas::peak_bytes() const {
  if (grid_.shard_groups.empty()) return 0;
  auto sizes = transformed(batches_, [&](const Batch& batch) { return bytes_of(batch); });
  std::ranges::sort(sizes, std::greater());
  // An accelerator may still be using the batch before.
  sizes.resize(std::max<int64_t>(2 * phase_lead() + 1, 2));
  return std::accumulate(sizes.begin(), sizes.end(),
                         static_cast<int64_t>(residuals_.tensor.nbytes()));
}

int64_t Replicas::quantized_bytes(const InFlight& in_flight) {
  int64_t size = 0;
  for (const Run& run : in_flight.runs) size += eight_bit_bytes(run.range.size());
  return size;
}

at::Tensor Replicas::quantize_own(const InFlight& in_flight) {
  at::Tensor bytes = in_flight.own.new_empty({quantized_bytes(in_flight)}, at::kByte);
  Slicer all_codes(bytes);
  Slicer all_values(in_flight.own);
  for (const Run& run : in_flight.runs) {
    const at::Tensor values = all_values.take(run.range.size());
    const at::Tensor codes = all_codes.take(eight_bit_bytes(values.numel()));
    const double scale = in_flight.terms.gradient_scale(run.parameter).value_or(1);
    to_eight_bits(values, codes, {run.residual, scale});
    from_eight_bits(codes, values);
  }
  return bytes;
}

void Replicas::send(InFlight& in_flight) {
  const Batch& batch = in_flight.batch;
  const ShardStore& store = shards_.store();
  int64_t size = 0;
  for (const Run& run : in_flight.runs) size += run.range.size();
  in_flight.own = at::empty({size}, at::TensorOptions(type_of(batch)).device(store.device()));
  in_flight.counted =
      store.ledger()->record(Kind::kBuffers, bytes_of(batch) / batch.size * size, true);
  Slicer own(in_flight.own);
  for (const Run& run : in_flight.runs) in_flight.terms.read(run, own.take(run.range.size()));
  if (batch.native) {
    in_flight.own = shards_.mesh()[Dims::kReplicate].all_reduce(
        in_flight.own, concat("a sum of the replicas' ", in_flight.terms.what));
    return in_flight.addends.push_back({{in_flight.own}});
  }
  const auto is_quantized = [&](int rank) {
    return in_flight.compressed && rounds_term_of(batch, rank);
  };
  std::vector<int> to;
  std::map<int, bool> from;
  for (const int rank : batch.ranks) {
    if (rank != me_ && (batch.root < 0 || batch.root == rank)) to.push_back(rank);
    if (rank != me_ && (batch.root < 0 || batch.root == me_)) from[rank] = is_quantized(rank);
  }
  exchange(in_flight, is_quantized(me_) ? quantize_own(in_flight) : in_flight.own, to, from);
}

void Replicas::exchange(InFlight& in_flight, const at::Tensor& tensor, const std::vector<int>& to,
                        const std::map<int, bool>& from) {
  const at::Tensor& own = in_flight.own;
  if (own.is_cpu()) {
    for (const int rank : to)
      p2p_.send(rank, concat(in_flight.batch.key, " at ", me_), {{}, {tensor}});
    return;
  }
  std::vector<PeerTensor> receives;
  for (const auto& [rank, quantized] : from) {
    in_flight.received[rank] = quantized ? own.new_empty({quantized_bytes(in_flight)}, at::kByte)
                                         : own.new_empty(own.sizes());
    receives.push_back({rank, in_flight.received[rank]});
  }
  const auto sends = transformed(to, [&](int rank) { return PeerTensor{rank, tensor}; });
  shards_.mesh().job().send_and_receive(sends, receives).order_before_current();
}

at::Tensor Replicas::receive(InFlight& in_flight, int from, bool quantized) {
  const std::string& name = shards_.layout().parameters()[in_flight.runs.front().parameter].name;
  const std::string what = concat("the other replicas' ", in_flight.terms.what, " of '", name, "'");
  at::Tensor received =
      in_flight.own.is_cpu()
          ? p2p_.receive(concat(in_flight.batch.key, " at ", from), what).tensors.at(0)
          : std::move(in_flight.received.extract(from).mapped());
  if (!quantized) return received;
  at::Tensor term = in_flight.own.new_empty(in_flight.own.sizes());
  Slicer codes(received);
  Slicer values(term);
  for (const Run& run : in_flight.runs) {
    from_eight_bits(codes.take(eight_bit_bytes(run.range.size())), values.take(run.range.size()));
  }
  return term;
}

void Replicas::collect(InFlight& in_flight) {
  const Batch& batch = in_flight.batch;
  if (batch.native) return;
  if (batch.root >= 0 && batch.root != me_)
    return exchange(in_flight, {}, {}, {{batch.root, in_flight.compressed}});
  std::vector<at::Tensor> unrounded;
  for (const int rank : batch.ranks) {
    const bool quantized = in_flight.compressed && rounds_term_of(batch, rank);
    const at::Tensor term = rank == me_ ? in_flight.own : receive(in_flight, rank, quantized);
    in_flight.addends.push_back({{term}});
    unrounded.push_back(quantized ? at::Tensor() : term);
  }
  if (in_flight.terms.inspect) in_flight.terms.inspect(batch.ranks, unrounded);
  if (batch.root < 0) return;
  aliquot::sum({in_flight.own}, in_flight.addends);
  in_flight.addends.assign(1, Addend{{in_flight.own}});
  const at::Tensor total = in_flight.compressed ? quantize_own(in_flight) : in_flight.own;
  std::vector<int> others = batch.ranks;
  std::erase(others, me_);
  exchange(in_flight, total, others, {});
}

void Replicas::finish(InFlight in_flight) {
  if (in_flight.addends.empty())
    in_flight.addends.push_back({{receive(in_flight, in_flight.batch.root, in_flight.compressed)}});
  Range place;
  for (const Run& run : in_flight.runs) {
    place = {place.end, place.end + run.range.size()};
    const auto in_run = [&](const Addend& all) { return Addend{all.values.part(place)}; };
    in_flight.terms.write(run, transformed(in_flight.addends, in_run));
  }
}

// No deadlock: a rank only ever waits for an earlier phase of the same batch, or an earlier batch.
void Replicas::sum(const Terms& terms) {
  std::vector<InFlight> batches;
  for (const Batch& batch : batches_) {
    if (batch.averages != terms.averages) continue;
    std::vector<Run> runs = batch.runs;
    std::erase_if(runs, [&](const Run& run) { return !terms.wanted(run.parameter); });
    const bool compressed = batch.compressible && terms.gradient_scale &&
                            std::ranges::all_of(runs, [&](const Run& run) {
                              return terms.gradient_scale(run.parameter).has_value();
                            });
    if (!runs.empty()) batches.push_back({batch, terms, std::move(runs), compressed});
  }
  const int64_t lead = phase_lead();
  const auto is_there = [&](int64_t index) { return index >= 0 && index < std::ssize(batches); };
  for (int64_t next = 0; next < std::ssize(batches) + 2 * lead; ++next) {
    if (is_there(next)) send(batches[next]);
    if (is_there(next - lead)) collect(batches[next - lead]);
    if (is_there(next - 2 * lead)) finish(std::move(batches[next - 2 * lead]));
  }
  p2p_.flush(concat("the other replicas to take their ", terms.what));
}

}  // namespace aliquot
