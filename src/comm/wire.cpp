#include "comm/wire.h"

#include <ATen/ops/from_blob.h>

#include "comm/outboxes.h"

namespace aliquot {
namespace {

class SharedWire final : public Wire {
 public:
  SharedWire(std::shared_ptr<Segment> segment, int rank, int size, int64_t capacity,
             const Alarm& alarm)
      : segment_(std::move(segment)), outboxes_(segment_->data(), rank, size, capacity, alarm) {}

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

  std::shared_ptr<Segment> segment_;
  Outboxes outboxes_;
};

}  // namespace

std::vector<at::Tensor> Wire::exchange(const Transfer& transfer) {
  if (transfer.send.size() == 1) return {at::Tensor()};
  const auto element_bytes = static_cast<int64_t>(c10::elementSize(transfer.type));
  for (size_t peer = 0; peer < transfer.send.size(); ++peer) {
    int64_t bytes = 0;
    for (const at::Tensor& piece : transfer.send[peer]) bytes += piece.numel() * element_bytes;
    sent_ += bytes;
    if (!mates_.empty() && !std::ranges::binary_search(mates_, static_cast<int>(peer)))
      sent_between_hosts_ += bytes;
    received_ += transfer.counts[peer] * element_bytes;
  }
  return shortcut_ ? move_on_two_wires(transfer) : move(transfer);
}

void Wire::span(const Hosts& hosts, int rank, std::unique_ptr<Wire> shortcut) {
  mates_ = hosts.mates(rank);
  shortcut_ = std::move(shortcut);
}

std::vector<at::Tensor> Wire::move_on_two_wires(Transfer transfer) {
  Transfer near(static_cast<int>(mates_.size()), transfer.type);
  for (size_t place = 0; place < mates_.size(); ++place) {
    std::swap(near.send[place], transfer.send[mates_[place]]);
    std::swap(near.counts[place], transfer.counts[mates_[place]]);
    std::swap(near.into[place], transfer.into[mates_[place]]);
  }
  const std::vector<at::Tensor> from_mates = shortcut_->move(near);
  std::vector<at::Tensor> received = move(transfer);
  for (size_t place = 0; place < mates_.size(); ++place)
    received[mates_[place]] = from_mates[place];
  return received;
}

at::Tensor Wire::pack(const std::vector<at::Tensor>& pieces, const at::Tensor& buffer,
                      int64_t& offset) {
  const int64_t start = offset;
  for (const at::Tensor& piece : pieces) {
    const auto bytes = static_cast<int64_t>(piece.nbytes());
    buffer.narrow(0, offset, bytes).view(piece.scalar_type()).copy_(piece);
    offset += bytes;
  }
  return buffer.narrow(0, start, offset - start).view(pieces.front().scalar_type());
}

std::unique_ptr<Wire> make_shared_wire(std::shared_ptr<Segment> segment, int rank, int size,
                                       int64_t capacity, const Alarm& alarm) {
  return std::make_unique<SharedWire>(std::move(segment), rank, size, capacity, alarm);
}

}  // namespace aliquot
