#include "comm/transport.h"

#include <ATen/ops/add.h>

#include "base/rank_set.h"
#include "base/transformed.h"

namespace aliquot {
namespace {

/// `out` may be one of the terms.
void add_in_order(at::Tensor out, const std::vector<at::Tensor>& terms) {
  // Torch adds two half-precision numbers in fp32 itself.
  if (terms.size() == 2) {
    at::add_out(out, terms[0], terms[1]);
    return;
  }
  const bool half = c10::isReducedFloatingType(out.scalar_type());
  const at::Tensor total = terms[0].to(half ? at::kFloat : out.scalar_type(), false, /*copy=*/true);
  for (size_t i = 1; i < terms.size(); ++i) total.add_(terms[i]);
  out.copy_(total);
}

int64_t longest(const std::vector<at::Tensor>& parts) {
  return std::ranges::max(parts, {}, &at::Tensor::numel).numel();
}

}  // namespace

std::vector<at::Tensor> Transport::exchange(const Transfer& transfer) {
  if (size_ == 1) return {at::Tensor()};
  const auto element_bytes = static_cast<int64_t>(c10::elementSize(transfer.type));
  Traffic traffic{.collectives = 1};
  for (int peer = 0; peer < size_; ++peer) {
    for (const at::Tensor& piece : transfer.send[peer])
      traffic = traffic + sending(peer, piece.numel() * element_bytes);
    traffic.received += transfer.counts[peer] * element_bytes;
  }
  count(traffic);
  return intra_host_ ? move_on_both(transfer) : move(transfer);
}

void Transport::all_to_all(const AllToAll& parts) {
  for (const Range range : split({0, parts.longest}, capacity_ / std::max(1, size_ - 1))) {
    Transfer transfer(size_, at::kByte);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (parts.send[peer].numel() > range.begin)
        transfer.send[peer] = {parts.send[peer].slice(0, range.begin, range.end)};
      if (parts.receive[peer].numel() <= range.begin) continue;
      transfer.into[peer] = parts.receive[peer].slice(0, range.begin, range.end);
      transfer.counts[peer] = transfer.into[peer].numel();
    }
    exchange(transfer);
  }
}

void Transport::all_gather(const at::Tensor& whole, const at::Tensor& own) {
  const auto parts = transformed(first_ranks(size_), [&](int rank) { return slices(whole, rank); });
  if (own.data_ptr() != parts[rank_].data_ptr()) parts[rank_].copy_(own);
  Transport::all_gather_uneven(parts);
}

void Transport::all_gather_uneven(const std::vector<at::Tensor>& parts) {
  for (const Range range : split({0, longest(parts)}, capacity_ / parts.front().element_size())) {
    const at::Tensor own = parts[rank_].slice(0, range.begin, range.end);
    Transfer transfer(size_, own.scalar_type());
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (own.numel() > 0) transfer.send[peer] = {own};
      if (parts[peer].numel() <= range.begin) continue;
      transfer.into[peer] = parts[peer].slice(0, range.begin, range.end);
      transfer.counts[peer] = transfer.into[peer].numel();
    }
    exchange(transfer);
  }
}

void Transport::broadcast(const at::Tensor& tensor, int root) {
  Transport::all_gather_uneven(only_at(root, tensor));
}

void Transport::sum_parts(const at::Tensor& out, const std::vector<at::Tensor>& parts) {
  const int64_t most = capacity_ / out.element_size() / std::max(1, size_ - 1);
  for (const Range range : split({0, longest(parts)}, most)) {
    const at::Tensor own = parts[rank_].slice(0, range.begin, range.end);
    Transfer transfer(size_, own.scalar_type());
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (parts[peer].numel() > range.begin)
        transfer.send[peer] = {parts[peer].slice(0, range.begin, range.end)};
      transfer.counts[peer] = own.numel();
    }
    std::vector<at::Tensor> terms = exchange(transfer);
    terms[rank_] = own;
    if (own.numel() > 0) add_in_order(out.slice(0, range.begin, range.end), terms);
  }
}

void Transport::reduce_scatter(const at::Tensor& whole) {
  sum_parts(slices(whole, rank_),
            transformed(first_ranks(size_), [&](int rank) { return slices(whole, rank); }));
}

void Transport::reduce(const at::Tensor& tensor, int root) {
  sum_parts(tensor, only_at(root, tensor));
}

// Two ranks both sum everything, which sends no more than halves would and takes one exchange.
void Transport::all_reduce(const at::Tensor& out, const at::Tensor& own) {
  if (size_ <= 2) return sum_parts(out, std::vector(size_, own));
  const auto parts_of = [&](const at::Tensor& flat) {
    return transformed(first_ranks(size_), [&](int rank) {
      return flat.slice(0, flat.numel() * rank / size_, flat.numel() * (rank + 1) / size_);
    });
  };
  const std::vector<at::Tensor> totals = parts_of(out);
  sum_parts(totals[rank_], parts_of(own));
  Transport::all_gather_uneven(totals);
}

void Transport::set_hosts(const Hosts& hosts, std::unique_ptr<Transport> intra_host) {
  local_ranks_ = hosts.local_ranks(rank_);
  two_levels_ = hosts.largest() > 1;
  intra_host_ = std::move(intra_host);
}

at::Tensor Transport::slices(const at::Tensor& whole, int first, int count) const {
  const int64_t length = whole.numel() / size_;
  return whole.narrow(0, first * length, count * length);
}

std::vector<at::Tensor> Transport::only_at(int root, const at::Tensor& tensor) const {
  std::vector<at::Tensor> parts(size_, tensor.narrow(0, 0, 0));
  parts[root] = tensor;
  return parts;
}

Traffic Transport::sending(int peer, int64_t bytes) const {
  const bool near = local_ranks_.empty() || std::ranges::binary_search(local_ranks_, peer);
  return {bytes, near ? 0 : bytes};
}

// Each byte leaves a host once, and the host's ranks share that.
Traffic Transport::around_ring(int64_t bytes) const {
  return {bytes, local_ranks_.empty() ? 0 : bytes / std::ssize(local_ranks_), bytes, 1};
}

std::vector<at::Tensor> Transport::move_on_both(Transfer transfer) {
  Transfer near(static_cast<int>(local_ranks_.size()), transfer.type);
  for (size_t place = 0; place < local_ranks_.size(); ++place) {
    std::swap(near.send[place], transfer.send[local_ranks_[place]]);
    std::swap(near.counts[place], transfer.counts[local_ranks_[place]]);
    std::swap(near.into[place], transfer.into[local_ranks_[place]]);
  }
  const std::vector<at::Tensor> from_local_ranks = intra_host_->move(near);
  std::vector<at::Tensor> received = move(transfer);
  for (size_t place = 0; place < local_ranks_.size(); ++place)
    received[local_ranks_[place]] = from_local_ranks[place];
  return received;
}

at::Tensor Transport::pack(const std::vector<at::Tensor>& pieces, const at::Tensor& buffer,
                           int64_t& offset) {
  const int64_t start = offset;
  for (const at::Tensor& piece : pieces) {
    const auto bytes = static_cast<int64_t>(piece.nbytes());
    buffer.narrow(0, offset, bytes).view(piece.scalar_type()).copy_(piece);
    offset += bytes;
  }
  return buffer.narrow(0, start, offset - start).view(pieces.front().scalar_type());
}

}  // namespace aliquot
