#include "comm/transport.h"

#include <ATen/ops/from_blob.h>

#include "comm/outboxes.h"

namespace aliquot {
namespace {

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(std::shared_ptr<SharedMemory> memory, int rank, int size, int64_t capacity,
                        const Alarm& alarm)
      : memory_(std::move(memory)), outboxes_(memory_->data(), rank, size, capacity, alarm) {}

 private:
  std::vector<at::Tensor> move(const Transfer& transfer) override {
    const int size = static_cast<int>(transfer.send.size());
    const at::Tensor outbox = at::from_blob(outboxes_.outbox(), {outboxes_.capacity()}, at::kByte);
    const at::Tensor* last = nullptr;
    int64_t start = 0;
    int64_t end = 0;
    for (int peer = 0; peer < size; ++peer) {
      const auto& pieces = transfer.send[peer];
      if (pieces.empty()) continue;
      if (last == nullptr || !last->is_same(pieces.front())) {
        start = end;
        pack(pieces, outbox, end);
        last = &pieces.front();
      }
      outboxes_.address(peer, start);
    }
    outboxes_.publish();

    std::vector<at::Tensor> received(size);
    for (int peer = 0; peer < size; ++peer) {
      if (transfer.counts[peer] == 0) continue;
      received[peer] = at::from_blob(const_cast<std::byte*>(outboxes_.from(peer)),
                                     {transfer.counts[peer]}, transfer.type);
      if (transfer.into[peer].defined()) received[peer] = transfer.into[peer].copy_(received[peer]);
    }
    return received;
  }

  std::shared_ptr<SharedMemory> memory_;
  Outboxes outboxes_;
};

}  // namespace

std::vector<at::Tensor> Transport::exchange(const Transfer& transfer) {
  if (transfer.send.size() == 1) return {at::Tensor()};
  const auto element_bytes = static_cast<int64_t>(c10::elementSize(transfer.type));
  for (size_t peer = 0; peer < transfer.send.size(); ++peer) {
    int64_t bytes = 0;
    for (const at::Tensor& piece : transfer.send[peer]) bytes += piece.numel() * element_bytes;
    sent_ += bytes;
    if (!local_ranks_.empty() && !std::ranges::binary_search(local_ranks_, static_cast<int>(peer)))
      sent_between_hosts_ += bytes;
    received_ += transfer.counts[peer] * element_bytes;
  }
  return intra_host_ ? move_on_both(transfer) : move(transfer);
}

void Transport::set_hosts(const Hosts& hosts, int rank, std::unique_ptr<Transport> intra_host) {
  local_ranks_ = hosts.local_ranks(rank);
  intra_host_ = std::move(intra_host);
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

std::unique_ptr<Transport> make_shared_memory_transport(std::shared_ptr<SharedMemory> memory,
                                                        int rank, int size, int64_t capacity,
                                                        const Alarm& alarm) {
  return std::make_unique<SharedMemoryTransport>(std::move(memory), rank, size, capacity, alarm);
}

}  // namespace aliquot
