#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <vector>

#include "base/hosts.h"
#include "comm/alarm.h"
#include "comm/shared_memory.h"

namespace aliquot {

/// One all-to-all exchange, as one rank sees it. Tensors are flat, contiguous and of `type`; lists
/// are by rank.
struct Transfer {
  Transfer(int size, at::ScalarType type) : type(type), send(size), counts(size), into(size) {}

  at::ScalarType type;
  /// The pieces for each rank, which arrive concatenated.
  std::vector<std::vector<at::Tensor>> send;
  /// How many elements come from each rank.
  std::vector<int64_t> counts;
  /// Where each rank's elements should go. Left undefined, they stay in the transport's buffers.
  std::vector<at::Tensor> into;
};

/// Bytes of tensors that a rank has moved.
struct Traffic {
  int64_t sent = 0;
  /// The part of `sent` that went to other hosts.
  int64_t between_hosts = 0;
  int64_t received = 0;

  Traffic operator+(const Traffic& other) const {
    return {sent + other.sent, between_hosts + other.between_hosts, received + other.received};
  }
};

/// An all-to-all through fixed buffers, over shared memory, Gloo or NCCL. Every collective of the
/// engine is made of its exchanges. Only the worker thread uses it.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Collective. Gives what came from each rank, valid until the next exchange and ordered on the
  /// current stream. A tensor that goes to several ranks takes space in the buffers once.
  std::vector<at::Tensor> exchange(const Transfer& transfer);

  /// Called before any exchange, if the ranks are on several hosts. `intra_host`, unless null, is a
  /// transport among this host's ranks, which then carries all that passes between them.
  void set_hosts(const Hosts& hosts, int rank, std::unique_ptr<Transport> intra_host);

  Traffic traffic() const { return {sent_, sent_between_hosts_, received_}; }

 protected:
  /// Copies `pieces` end to end to `offset` bytes into `buffer`, moves `offset` past them, and
  /// gives the copy.
  static at::Tensor pack(const std::vector<at::Tensor>& pieces, const at::Tensor& buffer,
                         int64_t& offset);

 private:
  virtual std::vector<at::Tensor> move(const Transfer& transfer) = 0;

  std::vector<at::Tensor> move_on_both(Transfer transfer);

  /// The ranks of this host; empty if there is no other host.
  std::vector<int> local_ranks_;
  std::unique_ptr<Transport> intra_host_;
  std::atomic<int64_t> sent_ = 0;
  std::atomic<int64_t> sent_between_hosts_ = 0;
  std::atomic<int64_t> received_ = 0;
};

/// Uses the first `Outboxes::bytes_needed(size, capacity)` bytes of the shared memory.
std::unique_ptr<Transport> make_shared_memory_transport(std::shared_ptr<SharedMemory> memory,
                                                        int rank, int size, int64_t capacity,
                                                        const Alarm& alarm);

}  // namespace aliquot
