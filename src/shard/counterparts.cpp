#include "shard/counterparts.h"

#include <ATen/ops/empty.h>

#include <numeric>

namespace aliquot {
namespace {

/// Between islands the whole model passes, and the link must not wait for the sums. So each part of
/// the work is this many batches ahead of the next.
constexpr int64_t kLead = 2;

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

Counterparts::Counterparts(Shards& shards, const std::function<Layout(int leader)>& layout_of)
    : shards_(shards), courier_(shards.mesh().courier()), me_(shards.mesh().world().rank()) {
  const int64_t most = shards.store().device().is_cpu() ? 128 * kKiB : 8 * kMiB;
  std::map<int, std::pair<Layout, std::vector<int>>> by_leader;
  struct Series {
    size_t open = 0;
    size_t batches = 0;
  };
  std::map<std::pair<std::vector<int>, int>, Series> by_ranks_and_type;
  for (int parameter = 0; parameter < std::ssize(shards.layout().parameters()); ++parameter) {
    const Portion& portion = shards.portion(parameter);
    any_ = any_ || portion.copies.size() > 1;
    if (!portion.is_shared()) continue;
    const Layout::Parameter& entry = shards.layout().parameters()[parameter];
    std::vector<std::vector<Owned>> groups;
    groups.reserve(portion.copies.size());
    for (const int leader : portion.copies) {
      if (!by_leader.contains(leader)) {
        by_leader.try_emplace(leader, layout_of(leader), shards.mesh().grid().data_group(leader));
      }
      groups.push_back(
          owners_in(by_leader.at(leader).first, by_leader.at(leader).second, parameter));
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
        if (owned.rank == me_) span = owned.span;
      }
      if (span < 0) continue;
      Series& series = by_ranks_and_type[{ranks, entry.type}];
      if (series.batches == 0 || batches_[series.open].size + range.size() > most) {
        const int root = ranks.size() > 2 ? ranks[series.batches % ranks.size()] : -1;
        series = {batches_.size(), series.batches + 1};
        batches_.push_back({concat("parameter ", parameter, " from ", range.begin), ranks, root});
      }
      Batch& batch = batches_[series.open];
      batch.runs.push_back({parameter, span, range.shifted(entry.range.begin)});
      batch.size += range.size();
    }
  }
}

double Counterparts::share() const {
  const Mesh& mesh = shards_.mesh();
  return static_cast<double>(mesh.data().size()) / mesh.grid().data_ranks(mesh.place().position);
}

at::ScalarType Counterparts::type_of(const Batch& batch, bool exact) const {
  const int parameter = batch.runs.front().parameter;
  const auto type = static_cast<at::ScalarType>(shards_.layout().parameters()[parameter].type);
  return exact ? exact_type(type) : type;
}

int64_t Counterparts::bytes_of(const Batch& batch, bool exact) const {
  const size_t terms = batch.root == me_ ? batch.ranks.size() : 2;
  return batch.size * static_cast<int64_t>(terms * c10::elementSize(type_of(batch, exact)));
}

int64_t Counterparts::peak_bytes(bool exact) const {
  if (shards_.mesh().grid().islands.empty()) return 0;
  std::vector<int64_t> sizes;
  sizes.reserve(batches_.size());
  for (const Batch& batch : batches_) sizes.push_back(bytes_of(batch, exact));
  std::ranges::sort(sizes, std::greater());
  sizes.resize(2 * kLead + 1);
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
}

void Counterparts::send(Flight& flight, const Terms& terms) {
  const Batch& batch = *flight.batch;
  const Store& store = shards_.store();
  int64_t size = 0;
  for (const Run& run : flight.runs) size += run.range.size();
  flight.own =
      at::empty({size}, at::TensorOptions(type_of(batch, terms.exact)).device(store.device()));
  flight.counted = store.ledger()->record(Kind::kBuffers,
                                          bytes_of(batch, terms.exact) / batch.size * size, true);
  Range place;
  for (const Run& run : flight.runs) {
    place = {place.end, place.end + run.range.size()};
    terms.read(run, part(flight.own, place));
  }
  for (const int rank : batch.ranks) {
    if (rank == me_ || (batch.root >= 0 && rank != batch.root)) continue;
    courier_.send(rank, concat(batch.key, " at ", me_), {{}, {flight.own}});
  }
}

at::Tensor Counterparts::receive(const Flight& flight, const Terms& terms, int from) {
  const std::string& name = shards_.layout().parameters()[flight.runs.front().parameter].name;
  return courier_
      .receive(concat(flight.batch->key, " at ", from),
               concat("the other copies' ", terms.what, " of '", name, "'"))
      .tensors.at(0);
}

void Counterparts::collect(Flight& flight, const Terms& terms) {
  const Batch& batch = *flight.batch;
  if (batch.root >= 0 && batch.root != me_) return;
  flight.addends.reserve(batch.ranks.size());
  for (const int rank : batch.ranks) {
    flight.addends.push_back(rank == me_ ? flight.own : receive(flight, terms, rank));
  }
  if (terms.inspect) terms.inspect(batch.ranks, flight.addends);
  if (batch.root < 0) return;
  std::vector<Addend> addends;
  addends.reserve(flight.addends.size());
  for (const at::Tensor& term : flight.addends) addends.push_back({{term}});
  aliquot::sum({flight.own}, addends);
  flight.addends = {flight.own};
  for (const int rank : batch.ranks) {
    if (rank != me_) courier_.send(rank, concat(batch.key, " at ", me_), {{}, {flight.own}});
  }
}

void Counterparts::finish(Flight flight, const Terms& terms) {
  if (flight.addends.empty()) flight.addends = {receive(flight, terms, flight.batch->root)};
  std::vector<Addend> addends(flight.addends.size());
  Range place;
  for (const Run& run : flight.runs) {
    place = {place.end, place.end + run.range.size()};
    for (size_t i = 0; i < addends.size(); ++i) addends[i] = {{part(flight.addends[i], place)}};
    terms.write(run, addends);
  }
}

// A rank only ever waits for an earlier part of the same batch, or for an earlier batch.
void Counterparts::sum(const Terms& terms) {
  std::vector<Flight> flights;
  for (const Batch& batch : batches_) {
    std::vector<Run> runs = batch.runs;
    std::erase_if(runs, [&](const Run& run) { return !terms.wanted(run.parameter); });
    if (!runs.empty()) flights.push_back({&batch, std::move(runs)});
  }
  const int64_t lead = shards_.mesh().grid().islands.empty() ? 0 : kLead;
  const auto is_there = [&](int64_t index) { return index >= 0 && index < std::ssize(flights); };
  for (int64_t next = 0; next < std::ssize(flights) + 2 * lead; ++next) {
    if (is_there(next)) send(flights[next], terms);
    if (is_there(next - lead)) collect(flights[next - lead], terms);
    if (is_there(next - 2 * lead)) finish(std::move(flights[next - 2 * lead]), terms);
  }
  courier_.flush(concat("the other copies to take their ", terms.what));
}

}  // namespace aliquot
