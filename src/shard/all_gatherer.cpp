#include "shard/all_gatherer.h"

#include "base/transformed.h"
#include "shard/eight_bits.h"
#include "solver/memory.h"

namespace aliquot {

int64_t AllGatherer::Pass::proxied_bytes(int owner) const {
  if (compressed) return eight_bit_bytes(sizes[owner]);
  return round_up(sizes[owner] * static_cast<int64_t>(c10::elementSize(type)), kProxyAlignment);
}

AllGatherer::AllGatherer(ProxyBuffers& proxy) : proxy_(proxy) {
  if (!proxy.store.policy().host_copy || hosts_.count() == 1) return;
  Range place;
  for (int bucket = 0; bucket < std::ssize(layout_.buckets()); ++bucket) {
    const Layout::Bucket& entry = layout_.buckets()[bucket];
    const Pass pass = pass_over({.unit = entry.unit, .version = 0}, bucket, entry.range);
    place = copy_places_.emplace_back(Range{place.end, place.end + landing_bytes(pass, me_)});
  }
  copy_versions_.assign(layout_.units().size(), -1);
  host_copy_ = proxy.store.new_buffer(place.end);
}

AllGatherer::Pass AllGatherer::pass_over(const Read& read, int bucket, Range range) const {
  Pass pass{proxy_.store.type(read.state_kind, read.unit)};
  pass.targets.resize(hosts_.ranks());
  for (int owner = 0; owner < hosts_.ranks(); ++owner)
    pass.sizes.push_back(intersect(range, layout_.slice(bucket, owner)).size());
  pass.compressed = compresses(read);
  return pass;
}

bool AllGatherer::compresses(const Read& read) const {
  return read.version >= 0 && proxy_.store.policy().compress_weights && hosts_.count() > 1 &&
         suits_eight_bits(layout_, read.unit);
}

// NCCL would connect a lone reader to every rank, so all accelerators gather what any of them
// reads.
bool AllGatherer::is_plain_all_gather(const Read& read, const RankSet& readers) const {
  const ShardStore& store = proxy_.store;
  if (hosts_.ranks() == 1 || !needs_no_proxies() || compresses(read) ||
      (read.version >= 0 && !copy_versions_.empty())) {
    return false;
  }
  return !store.device().is_cpu() ||
         (readers.size() == hosts_.ranks() && !(read.to_buffer && store.is_offloaded(read.to)));
}

void AllGatherer::read(const Read& read, const RankSet& readers, const at::Tensor& into) {
  if (read.to_buffer && hosts_.ranks() == 1 &&
      proxy_.store.coincide(read.state_kind, read.to, read.unit)) {
    return;
  }
  const bool copied = read.version >= 0 && !copy_versions_.empty() &&
                      std::exchange(copy_versions_[read.unit], read.version) == read.version;
  const bool plain = is_plain_all_gather(read, readers);
  for (const int bucket : layout_.units()[read.unit].buckets) {
    const Range all = layout_.buckets()[bucket].range;
    const Range wanted = intersect(all, {read.begin, read.end});
    if (plain && wanted == all && layout_.buckets()[bucket].home < 0) {
      gather_bucket(read, bucket, into);
    } else if (!wanted.empty()) {
      read_in_passes(read, bucket, readers.list(), into, copied);
    }
  }
}

void AllGatherer::gather_bucket(const Read& read, int bucket, const at::Tensor& into) {
  const ShardStore& store = proxy_.store;
  const Range all = layout_.buckets()[bucket].range;
  Lease source =
      store.lease(read.state_kind, false, bucket, layout_.slice(bucket, me_), Access::kRead);
  Lease target =
      read.to_buffer ? store.lease(read.to, false, bucket, all, Access::kWrite) : Lease();
  at::Tensor whole = into.defined() ? part(into, all.shifted(-read.begin)) : target.tensor();
  if (!whole.defined())
    whole = Slicer(proxy_.bucket.tensor).take(all.size(), store.type(read.state_kind, read.unit));
  const at::Tensor own = source.tensor();
  const int owner = layout_.units()[read.unit].owner;
  if (owner < 0) return proxy_.transport->all_gather(whole, own);
  if (owner == me_ && own.data_ptr() != whole.data_ptr()) whole.copy_(own);
  proxy_.transport->broadcast(whole, owner);
}

void AllGatherer::read_in_passes(const Read& read, int bucket, const std::vector<int>& readers,
                                 const at::Tensor& into, bool copied) {
  const ShardStore& store = proxy_.store;
  const bool in_place = read.to_buffer && store.coincide(read.state_kind, read.to, read.unit);
  const auto width = static_cast<int64_t>(c10::elementSize(store.type(read.state_kind, read.unit)));
  const Range wanted = intersect(layout_.buckets()[bucket].range, {read.begin, read.end});
  for (const Range range : split(wanted, proxy_.capacity / width)) {
    Pass pass = pass_over(read, bucket, range);
    if (read.version >= 0 && !copy_versions_.empty())
      pass.kept = part(host_copy_.tensor, copy_places_[bucket]);
    pass.landed = copied;
    Leases leases;
    const auto lease = [&](StateKind state_kind, Range piece, Access access) {
      return leases.emplace_back(store.lease(state_kind, false, bucket, piece, access)).tensor();
    };
    for (int owner = 0; owner < hosts_.ranks(); ++owner) {
      const Range piece = intersect(range, layout_.slice(bucket, owner));
      if (piece.empty()) continue;
      at::Tensor& target = pass.targets[owner];
      if (into.defined()) target = part(into, piece.shifted(-read.begin));
      if (read.to_buffer && !(owner == me_ && in_place))
        target = lease(read.to, piece, Access::kWrite);
      if (owner != me_) continue;
      pass.source = lease(read.state_kind, piece, Access::kRead);
      if (target.defined()) target.copy_(pass.source);
    }
    spread(pass, readers);
  }
}

void AllGatherer::fill(int bucket, const at::Tensor& whole) {
  const Layout::Bucket& entry = layout_.buckets()[bucket];
  const auto slice_of = [&](int rank) {
    return part(whole, layout_.slice(bucket, rank).shifted(-entry.range.begin));
  };
  if (const int owner = layout_.units()[entry.unit].owner; owner >= 0)
    return broadcast(whole, owner);
  if (needs_no_proxies() && entry.home < 0)
    return proxy_.transport->all_gather(whole, slice_of(me_));
  const std::vector<at::Tensor> slices = transformed(first_ranks(hosts_.ranks()), slice_of);
  needs_no_proxies() ? proxy_.transport->all_gather_uneven(slices) : fill_through_proxies(slices);
}

void AllGatherer::broadcast(const at::Tensor& tensor, int root) {
  if (needs_no_proxies()) return proxy_.transport->broadcast(tensor, root);
  std::vector<at::Tensor> parts(hosts_.ranks(), tensor.narrow(0, 0, 0));
  parts[root] = tensor;
  fill_through_proxies(parts);
}

void AllGatherer::fill_through_proxies(const std::vector<at::Tensor>& parts) {
  const auto sizes = transformed(parts, &at::Tensor::numel);
  const int64_t senders = std::max<int64_t>(1, hosts_.ranks() - std::ranges::count(sizes, 0));
  const int64_t most = proxy_.capacity / parts.front().element_size() / senders;
  for (const Range range : split({0, std::ranges::max(sizes)}, most)) {
    Pass pass{parts.front().scalar_type()};
    for (const at::Tensor& each : parts)
      pass.sizes.push_back(
          pass.targets.emplace_back(each.slice(0, range.begin, range.end)).numel());
    if (pass.sizes[me_] > 0) pass.source = pass.targets[me_];
    spread(pass, first_ranks(hosts_.ranks()));
  }
}

int64_t AllGatherer::landing_bytes(const Pass& pass, int proxy) const {
  int64_t bytes = 0;
  for (const int owner : hosts_.proxied_by(proxy)) bytes += pass.proxied_bytes(owner);
  return bytes;
}

/// Whether a host with these readers takes the other hosts' pieces through its proxies.
bool AllGatherer::is_proxied(const Pass& pass, const std::vector<int>& readers) const {
  return pass.kept.defined() || (pass.compressed && !readers.empty()) ||
         (readers.size() > 1 && !needs_no_proxies());
}

void AllGatherer::spread(const Pass& pass, const std::vector<int>& readers) {
  Readers by_host(hosts_.count());
  for (const int reader : readers) by_host[hosts_.of(reader)].push_back(reader);
  const at::Tensor& landing = pass.kept.defined() ? pass.kept : proxy_.plain.tensor;
  send_and_land(pass, by_host, landing);
  if (std::ranges::any_of(by_host, [&](auto& there) { return is_proxied(pass, there); })) {
    const std::vector<int>& here = by_host[hosts_.of(me_)];
    pass_on(pass, is_proxied(pass, here) ? here : std::vector<int>(), landing);
  }
}

void AllGatherer::send_and_land(const Pass& pass, const Readers& readers,
                                const at::Tensor& landing) {
  const int home = hosts_.of(me_);
  Transfer transfer(hosts_.ranks(), pass.type);
  at::Tensor leaving;
  for (int host = 0; host < hosts_.count() && pass.source.defined(); ++host) {
    if (host == home || !is_proxied(pass, readers[host])) {
      for (const int reader : readers[host]) {
        if (reader != me_) transfer.send[reader] = {pass.source};
      }
    } else if (!pass.landed) {
      if (pass.compressed && !leaving.defined()) {
        leaving = proxy_.leaving.tensor.narrow(0, 0, pass.proxied_bytes(me_));
        to_eight_bits(pass.source, leaving);
      }
      transfer.send[hosts_.proxy(host, me_)] = {pass.compressed ? leaving.view(pass.type)
                                                                : pass.source};
    }
  }
  Slicer places(landing);
  const bool proxied = is_proxied(pass, readers[home]);
  for (int owner = 0; owner < hosts_.ranks(); ++owner) {
    if (owner == me_ || pass.sizes[owner] == 0) continue;
    at::Tensor& into = transfer.into[owner];
    if (!proxied || hosts_.of(owner) == home) {
      into = pass.targets[owner];
    } else if (!pass.landed && hosts_.proxy(home, owner) == me_) {
      into = places.take(pass.proxied_bytes(owner)).view(pass.type);
      if (!pass.compressed) into = into.narrow(0, 0, pass.sizes[owner]);
    }
    transfer.counts[owner] = into.defined() ? into.numel() : 0;
  }
  proxy_.transport->exchange(transfer);
}

void AllGatherer::pass_on(const Pass& pass, const std::vector<int>& readers,
                          const at::Tensor& landing) {
  Transfer transfer(hosts_.ranks(), at::kByte);
  const int64_t bytes = readers.empty() ? 0 : landing_bytes(pass, me_);
  const at::Tensor own = bytes > 0 ? landing.narrow(0, 0, bytes) : at::Tensor();
  for (const int reader : readers) {
    if (reader != me_ && own.defined()) transfer.send[reader] = {own};
  }
  const bool reading = std::ranges::binary_search(readers, me_);
  for (const int local_rank : hosts_.local_ranks(me_)) {
    if (reading && local_rank != me_) transfer.counts[local_rank] = landing_bytes(pass, local_rank);
  }
  std::vector<at::Tensor> received = proxy_.transport->exchange(transfer);
  if (!reading) return;
  received[me_] = own;
  for (const int local_rank : hosts_.local_ranks(me_)) {
    Slicer pieces(received[local_rank]);
    for (const int owner : hosts_.proxied_by(local_rank)) {
      if (pass.sizes[owner] == 0) continue;
      const at::Tensor piece = pieces.take(pass.proxied_bytes(owner));
      if (pass.compressed) {
        from_eight_bits(piece, pass.targets[owner]);
      } else {
        pass.targets[owner].copy_(piece.view(pass.type).narrow(0, 0, pass.sizes[owner]));
      }
    }
  }
}

}  // namespace aliquot
