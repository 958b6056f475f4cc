#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/c10d.h"

namespace aliquot {
namespace {

/// Uses none of Gloo's own collectives. Its reduce-scatter sends twice as much, its all-gather
/// takes a message for each rank, and neither can be interrupted.
class GlooTransport final : public PairwiseTransport {
 public:
  GlooTransport(BackendPtr backend, TransportBuffers buffers, Alarm& alarm,
                std::vector<int> job_ranks)
      : PairwiseTransport(backend ? backend->getRank() : 0, static_cast<int>(job_ranks.size()),
                          std::move(buffers)),
        backend_(std::move(backend)),
        alarm_(alarm),
        job_ranks_(std::move(job_ranks)) {}

 private:
  void transfer(const std::vector<PeerTensor>& sends,
                const std::vector<PeerTensor>& receives) override {
    int peer = 0;
    try {
      for (const bool receiving : {true, false}) {
        for (const PeerTensor& each : receiving ? receives : sends) {
          peer = each.peer;
          std::vector<at::Tensor> tensors{each.tensor};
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
  Alarm& alarm_;
  std::vector<int> job_ranks_;
  /// Kept after a failure, since Gloo's own thread may still use their buffers.
  std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> pending_;
};

}  // namespace

std::unique_ptr<PairwiseTransport> make_gloo_transport(BackendPtr backend, TransportBuffers buffers,
                                                       Alarm& alarm, std::vector<int> job_ranks) {
  return std::make_unique<GlooTransport>(std::move(backend), std::move(buffers), alarm,
                                         std::move(job_ranks));
}

}  // namespace aliquot
