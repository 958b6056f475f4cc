// [Note: hierarchical collectives]
// Each byte crosses between two hosts once. For each owner on another host, one rank of this host
// is the *proxy* (see Hosts). In a reduce-scatter the proxy sums its local ranks' gradients and
// sends the owner one term; in an all-gather it takes the owner's slice and passes it on. Only what
// crosses hosts is ever quantized.
//
// NCCL knows the hosts itself, so accelerators have proxies only to quantize, or for a host copy.
#pragma once

#include "comm/transport.h"
#include "shard/shard_store.h"

namespace aliquot {

/// What a shard group's AllGatherer and ReduceScatterer share.
struct ProxyBuffers {
  ShardStore& store;
  const Hosts& hosts;
  /// The one for the collective at hand; see [Note: launch order].
  Transport* transport = nullptr;
  /// The most bytes of a state buffer in one exchange.
  int64_t capacity = 0;
  /// Scratch for elements that are not quantized. Like the other two buffers, it holds them for one
  /// exchange and the next, and is empty unless the hosts and the policy need it.
  Buffer plain = {};
  /// Scratch for quantized elements that are sent.
  Buffer leaving = {};
  /// Scratch for quantized gradients that are received.
  Buffer arriving = {};
  /// On an accelerator: scratch for one whole bucket.
  Buffer bucket = {};
};

/// Hands out consecutive views of a flat tensor.
class Slicer {
 public:
  explicit Slicer(at::Tensor flat) : flat_(std::move(flat)) {}

  at::Tensor take(int64_t size) {
    return flat_.narrow(0, std::exchange(used_, used_ + size), size);
  }
  /// `size` elements of `type`, from a tensor of bytes.
  at::Tensor take(int64_t size, at::ScalarType type) {
    return take(size * static_cast<int64_t>(c10::elementSize(type))).view(type);
  }

 private:
  at::Tensor flat_;
  int64_t used_ = 0;
};

}  // namespace aliquot
