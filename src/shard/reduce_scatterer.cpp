#include "shard/reduce_scatterer.h"

#include <set>

#include "shard/eight_bits.h"

namespace aliquot {
namespace {

bool may_compress(const ProxyBuffers& proxy, int bucket) {
  const Layout& layout = proxy.store.layout();
  const int unit = layout.buckets()[bucket].unit;
  return proxy.store.policy().compress_gradients && proxy.hosts.count() > 1 &&
         layout.units()[unit].trainable && suits_eight_bits(layout, unit);
}

}  // namespace

std::vector<int> ReduceScatterer::Round::spans_of(int rank) const {
  std::vector<int> spans;
  for (const auto& [span, ranks] : holders) {
    if (ranks.contains(rank)) spans.push_back(span);
  }
  return spans;
}

double ReduceScatterer::Round::factor_of(int rank) const {
  return std::ranges::find_if(factors, [&](auto& each) { return each.ranks.contains(rank); })
      ->value;
}

ReduceScatterer::ReduceScatterer(ProxyBuffers& proxy)
    : proxy_(proxy), residual_places_(layout_.buckets().size()) {
  int64_t size = 0;
  for (int bucket = 0; bucket < std::ssize(layout_.buckets()); ++bucket) {
    if (!may_compress(proxy, bucket)) continue;
    residual_places_[bucket] = size;
    for (const int owner : proxied_) size += layout_.slice(bucket, owner).size();
  }
  residuals_ = proxy.store.new_buffer(size, at::kBFloat16);
}

at::Tensor ReduceScatterer::residual(int bucket, int owner, Range piece) const {
  int64_t start = residual_places_[bucket];
  for (const int other : proxied_) start += other < owner ? layout_.slice(bucket, other).size() : 0;
  return part(residuals_.tensor, piece.shifted(start - layout_.slice(bucket, owner).begin));
}

void ReduceScatterer::clear_residuals(int parameter) {
  for (const int span : layout_.parameters()[parameter].spans) {
    const int bucket = layout_.spans()[span].bucket;
    if (!may_compress(proxy_, bucket)) return;
    for (const int owner : proxied_) {
      const Range piece = layout_.piece(span, owner);
      if (!piece.empty()) residual(bucket, owner, piece).zero_();
    }
  }
}

bool ReduceScatterer::compresses(const Round& round) const {
  return !round.sparse && may_compress(proxy_, round.bucket);
}

bool ReduceScatterer::has_proxies(const Round& round) const {
  return hosts_.count() > 1 && (proxy_.store.device().is_cpu() || compresses(round));
}

/// Whether the one rank that has a slice of the bucket is the only one to bring gradients for it.
bool ReduceScatterer::stays_at_home(const Round& round) const {
  const Layout::Bucket& bucket = layout_.buckets()[round.bucket];
  return std::ranges::all_of(round.holders, [&](const auto& each) {
    return each.second.size() == 1 &&
           layout_.slice(round.bucket, each.second.front()) == bucket.range;
  });
}

/// Whether `host` sums its gradients before it sends them, or else each rank sends its own.
bool ReduceScatterer::sums_first(const Round& round, int host) const {
  return has_proxies(round) && (hosts_.members(host).size() > 1 || compresses(round));
}

std::vector<int> ReduceScatterer::spans_on(const Round& round, int host) const {
  std::set<int> spans;
  for (const int rank : hosts_.members(host)) {
    for (const int span : round.spans_of(rank)) spans.insert(span);
  }
  return {spans.begin(), spans.end()};
}

int64_t ReduceScatterer::count(const std::vector<int>& spans, int owner) const {
  int64_t size = 0;
  for (const int span : spans) size += layout_.piece(span, owner).size();
  return size;
}

void ReduceScatterer::send_pieces(const Round& round, int owner,
                                  std::vector<at::Tensor>& to) const {
  Addends own;
  Slicer nothing{at::Tensor()};
  add_pieces(round, me_, owner, nothing, own);
  for (const auto& [span, addends] : own) {
    if (!addends.empty()) to.push_back(addends.front().values.stored);
  }
}

/// Adds the pieces that `rank` has for `owner`. Another rank's are the next in `received`.
void ReduceScatterer::add_pieces(const Round& round, int rank, int owner, Slicer& received,
                                 Addends& addends) const {
  const std::vector<int> spans = round.spans_of(rank);
  for (size_t i = 0; i < spans.size(); ++i) {
    const int span = spans[i];
    std::vector<Addend>& terms = addends[span];
    const Range piece = layout_.piece(span, owner);
    if (piece.empty()) continue;
    const at::Tensor elements =
        rank == me_ ? part(round.own[i], piece.shifted(-layout_.spans()[span].range.begin))
                    : received.take(piece.size());
    terms.push_back({{elements}, round.factor_of(rank)});
  }
}

void ReduceScatterer::sum_within_host(const Round& round, Transfer& onward) {
  const int home = hosts_.of(me_);
  Transfer transfer(hosts_.ranks(), onward.type);
  for (const int local_rank : hosts_.local_ranks(me_)) {
    if (local_rank == me_) continue;
    for (const int owner : hosts_.proxied_by(local_rank))
      send_pieces(round, owner, transfer.send[local_rank]);
    for (const int owner : proxied_)
      transfer.counts[local_rank] += count(round.spans_of(local_rank), owner);
  }
  const std::vector<at::Tensor> received =
      hosts_.largest() > 1 ? proxy_.transport->exchange(transfer) : transfer.into;
  if (!sums_first(round, home)) return;

  std::vector<Slicer> unread(received.begin(), received.end());
  Slicer plain(proxy_.plain.tensor);
  Slicer leaving(proxy_.leaving.tensor);
  for (const int owner : proxied_) {
    Addends addends;
    for (const int local_rank : hosts_.local_ranks(me_)) {
      add_pieces(round, local_rank, owner, unread[local_rank], addends);
    }
    std::erase_if(addends, [](const auto& entry) { return entry.second.empty(); });
    for (const auto& [span, terms] : addends) {
      const Range piece = layout_.piece(span, owner);
      at::Tensor total = plain.take(piece.size(), onward.type);
      sum({total}, terms);
      if (compresses(round)) {
        const at::Tensor bytes = leaving.take(eight_bit_bytes(piece.size()));
        to_eight_bits(total, bytes, {residual(round.bucket, owner, piece), round.scale});
        total = bytes.view(onward.type);
      }
      onward.send[owner].push_back(std::move(total));
    }
  }
}

ReduceScatterer::Addends ReduceScatterer::scatter(const Round& round) {
  if (stays_at_home(round)) {
    Addends addends;
    Slicer nothing{at::Tensor()};
    for (const auto& [span, ranks] : round.holders) addends[span];
    add_pieces(round, me_, me_, nothing, addends);
    return addends;
  }
  const bool native = !proxy_.store.device().is_cpu() && hosts_.ranks() > 1 && !compresses(round) &&
                      layout_.buckets()[round.bucket].home < 0;
  return native ? reduce_natively(round) : exchange_terms(round);
}

ReduceScatterer::Addends ReduceScatterer::reduce_natively(const Round& round) {
  const Layout::Bucket& bucket = layout_.buckets()[round.bucket];
  const at::ScalarType type = exact_type(proxy_.store.type(StateKind::kGradients, bucket.unit));
  const at::Tensor whole = Slicer(proxy_.bucket.tensor).take(bucket.range.size(), type);
  const auto place = [&](Range range) { return part(whole, range.shifted(-bucket.range.begin)); };
  Addends addends;
  auto own = round.own.begin();
  for (const auto& [span, ranks] : round.holders) {
    // A sum of nothing is -0, which changes no other term.
    std::vector<Addend> terms;
    if (ranks.contains(me_)) terms.push_back({{*own++}, round.factor_of(me_)});
    sum({place(layout_.spans()[span].range)}, terms);
    std::vector<Addend>& total = addends[span];
    if (const Range piece = layout_.piece(span, me_); !piece.empty())
      total.push_back({{place(piece)}});
  }
  const int owner = layout_.units()[bucket.unit].owner;
  owner < 0 ? proxy_.transport->reduce_scatter(whole) : proxy_.transport->reduce(whole, owner);
  return addends;
}

ReduceScatterer::Addends ReduceScatterer::exchange_terms(const Round& round) {
  const int home = hosts_.of(me_);
  const bool compressed = compresses(round);
  Transfer transfer(hosts_.ranks(),
                    proxy_.store.type(StateKind::kGradients, layout_.buckets()[round.bucket].unit));
  if (has_proxies(round)) sum_within_host(round, transfer);

  // By rank: the spans of the sum that it sends for its host.
  std::map<int, std::vector<int>> sums;
  Slicer arriving(proxy_.arriving.tensor);
  for (int peer = 0; peer < hosts_.ranks(); ++peer) {
    if (peer == me_) continue;
    const int host = hosts_.of(peer);
    if (host == home || !sums_first(round, home)) send_pieces(round, peer, transfer.send[peer]);
    if (host == home || !sums_first(round, host)) {
      transfer.counts[peer] = count(round.spans_of(peer), me_);
    } else if (hosts_.proxy(host, me_) == peer) {
      transfer.counts[peer] = count(sums[peer] = spans_on(round, host), me_);
      if (!compressed || transfer.counts[peer] == 0) continue;
      int64_t bytes = 0;
      for (const int span : sums[peer]) bytes += eight_bit_bytes(layout_.piece(span, me_).size());
      transfer.into[peer] = arriving.take(bytes).view(transfer.type);
      transfer.counts[peer] = transfer.into[peer].numel();
    }
  }
  const std::vector<at::Tensor> received = proxy_.transport->exchange(transfer);

  Addends addends;
  Slicer plain(proxy_.plain.tensor);
  for (int rank = 0; rank < hosts_.ranks(); ++rank) {
    if (Slicer unread(received[rank]);
        hosts_.of(rank) == home || !sums_first(round, hosts_.of(rank))) {
      add_pieces(round, rank, me_, unread, addends);
    }
    if (!sums.contains(rank)) continue;
    Slicer pieces(transfer.counts[rank] > 0 ? received[rank].view(at::kByte) : at::Tensor());
    for (const int span : sums.at(rank)) {
      std::vector<Addend>& terms = addends[span];
      const int64_t size = layout_.piece(span, me_).size();
      if (size == 0) continue;
      terms.push_back({{(compressed ? plain : pieces).take(size, transfer.type)}});
      if (compressed)
        from_eight_bits(pieces.take(eight_bit_bytes(size)), terms.back().values.stored);
    }
  }
  return addends;
}

}  // namespace aliquot
