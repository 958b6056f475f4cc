#include <ATen/ops/view_as_real.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/c10d.h"

namespace aliquot {
namespace {

/// What is only copied goes as bytes, since NCCL lacks some of torch's types.
std::vector<at::Tensor> as_bytes(const at::Tensor& flat) {
  return {flat.view(at::kByte)};
}

std::vector<at::Tensor> as_real(const at::Tensor& flat) {
  return {flat.is_complex() ? at::view_as_real(flat).view({-1}) : flat};
}

/// Waiting for a Work orders the current stream, and does not block.
class DeviceTransport final : public PairwiseTransport {
 public:
  DeviceTransport(BackendPtr backend, TransportBuffers buffers)
      : PairwiseTransport(backend->getRank(), backend->getSize(), std::move(buffers)),
        backend_(std::move(backend)) {}

  void all_gather(const at::Tensor& whole, const at::Tensor& own) override {
    count(around_ring(others_part(whole)));
    backend_->_allgather_base(as_bytes(whole).front(), as_bytes(own).front())->wait();
  }

  void all_gather_uneven(const std::vector<at::Tensor>& parts) override {
    for (int root = 0; root < size(); ++root) {
      if (parts[root].numel() > 0) broadcast(parts[root], root);
    }
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    count(around_ring(others_part(tensor)));
    std::vector<at::Tensor> bytes = as_bytes(tensor);
    c10d::BroadcastOptions options;
    options.rootRank = root;
    backend_->broadcast(bytes, options)->wait();
  }

  void reduce_scatter(const at::Tensor& whole) override {
    count(around_ring(others_part(whole)));
    backend_->_reduce_scatter_base(as_real(slices(whole, rank())).front(), as_real(whole).front())
        ->wait();
  }

  void reduce(const at::Tensor& tensor, int root) override {
    count(around_ring(others_part(tensor)));
    std::vector<at::Tensor> real = as_real(tensor);
    c10d::ReduceOptions options;
    options.rootRank = root;
    backend_->reduce(real, options)->wait();
  }

  void all_reduce(const at::Tensor& out, const at::Tensor& own) override {
    count(around_ring(2 * others_part(own)));
    if (out.data_ptr() != own.data_ptr()) out.copy_(own);
    std::vector<at::Tensor> real = as_real(out);
    backend_->allreduce(real)->wait();
  }

 private:
  int64_t others_part(const at::Tensor& whole) const {
    return static_cast<int64_t>(whole.nbytes()) * (size() - 1) / size();
  }

  // As one group, they use this communicator and cannot block each other.
  void transfer(const std::vector<PeerTensor>& sends,
                const std::vector<PeerTensor>& receives) override {
    backend_->startCoalescing();
    for (const bool receiving : {true, false}) {
      for (const auto& [peer, tensor] : receiving ? receives : sends) {
        std::vector<at::Tensor> bytes = as_bytes(tensor);
        receiving ? backend_->recv(bytes, peer, 0) : backend_->send(bytes, peer, 0);
      }
    }
    backend_->endCoalescing()->wait();
  }

  BackendPtr backend_;
};

}  // namespace

std::unique_ptr<PairwiseTransport> make_device_transport(BackendPtr backend,
                                                         TransportBuffers buffers) {
  return std::make_unique<DeviceTransport>(std::move(backend), std::move(buffers));
}

}  // namespace aliquot
