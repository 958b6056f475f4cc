#include <ATen/ops/from_blob.h>

#include "comm/outboxes.h"
#include "comm/transport.h"

namespace aliquot {
namespace {

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(std::shared_ptr<SharedMemory> memory, int rank, int size, int64_t capacity,
                        const Alarm& alarm)
      : Transport(rank, size, capacity),
        memory_(std::move(memory)),
        outboxes_(memory_->data(), rank, size, capacity, alarm) {}

 private:
  std::vector<at::Tensor> move(const Transfer& transfer) override {
    const at::Tensor outbox = at::from_blob(outboxes_.outbox(), {outboxes_.capacity()}, at::kByte);
    const at::Tensor* last = nullptr;
    int64_t start = 0;
    int64_t end = 0;
    for (int peer = 0; peer < size(); ++peer) {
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

    std::vector<at::Tensor> received(size());
    for (int peer = 0; peer < size(); ++peer) {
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

std::unique_ptr<Transport> make_shared_memory_transport(std::shared_ptr<SharedMemory> memory,
                                                        int rank, int size, int64_t capacity,
                                                        const Alarm& alarm) {
  return std::make_unique<SharedMemoryTransport>(std::move(memory), rank, size, capacity, alarm);
}

}  // namespace aliquot
