#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/transformed.h"
#include "comm/c10d.h"

namespace aliquot {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Each byte goes once, straight to the rank that needs it. Gloo's own reduce-scatter sends twice
/// as much, and no library's sums in fp32 and in rank order.
class C10dTransport final : public Transport {
 public:
  C10dTransport(BackendPtr backend, at::Tensor send_buffer, at::Tensor receive_buffer, Alarm& alarm,
                std::vector<int> job_ranks)
      : backend_(std::move(backend)),
        send_buffer_(std::move(send_buffer)),
        receive_buffer_(std::move(receive_buffer)),
        alarm_(alarm),
        job_ranks_(std::move(job_ranks)) {}

 private:
  std::vector<at::Tensor> move(const Transfer& transfer) override {
    const size_t size = transfer.send.size();
    const at::Tensor nothing = receive_buffer_.new_empty({0}, transfer.type);
    std::vector<at::Tensor> outgoing(size, nothing);
    std::vector<at::Tensor> incoming(size, nothing);
    int64_t packed = 0;
    int64_t placed = 0;
    for (size_t peer = 0; peer < size; ++peer) {
      if (const auto& pieces = transfer.send[peer]; !pieces.empty()) {
        outgoing[peer] = pieces.size() == 1 ? pieces[0] : pack(pieces, send_buffer_, packed);
      }
      if (transfer.into[peer].defined()) {
        incoming[peer] = transfer.into[peer];
      } else if (const int64_t bytes = transfer.counts[peer] * nothing.element_size(); bytes > 0) {
        incoming[peer] = receive_buffer_.narrow(0, placed, bytes).view(transfer.type);
        placed += bytes;
      }
    }
    if (nothing.is_cpu()) {
      send_and_receive(outgoing, incoming);
    } else {
      // One group of NCCL sends and receives, in bytes as it lacks some of torch's types. Waiting
      // orders the stream and does not block.
      auto incoming_bytes = transformed(incoming, [](auto& each) { return each.view(at::kByte); });
      for (at::Tensor& each : outgoing) each = each.view(at::kByte);
      backend_->alltoall(incoming_bytes, outgoing)->wait();
    }
    return incoming;
  }

  void send_and_receive(const std::vector<at::Tensor>& outgoing,
                        const std::vector<at::Tensor>& incoming) {
    int peer = 0;
    try {
      for (const bool receiving : {true, false}) {
        for (peer = 0; peer < std::ssize(outgoing); ++peer) {
          std::vector<at::Tensor> tensors{receiving ? incoming[peer] : outgoing[peer]};
          if (tensors[0].numel() == 0) continue;
          pending_.emplace_back(peer, receiving ? backend_->recv(tensors, peer, 0)
                                                : backend_->send(tensors, peer, 0));
        }
      }
      for (const auto& pending : pending_) {
        peer = pending.first;
        alarm_.check();
        const std::stop_callback interrupt(alarm_.token(), [&] { pending.second->abort(); });
        if (!pending.second->wait(kGlooForever)) fail("the transfer was given up");
      }
    } catch (const std::exception& error) {
      fail<LinkError>("rank ", job_ranks_[peer], " died, or the link to it broke: ", error.what());
    }
    pending_.clear();
  }

  BackendPtr backend_;
  at::Tensor send_buffer_;
  at::Tensor receive_buffer_;
  Alarm& alarm_;
  std::vector<int> job_ranks_;
  /// Kept after a failure, since Gloo's own thread may still use their buffers.
  std::vector<std::pair<int, WorkPtr>> pending_;
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(BackendPtr backend, at::Tensor send_buffer,
                                               at::Tensor receive_buffer, Alarm& alarm,
                                               std::vector<int> job_ranks) {
  return std::make_unique<C10dTransport>(std::move(backend), std::move(send_buffer),
                                         std::move(receive_buffer), alarm, std::move(job_ranks));
}

}  // namespace aliquot
