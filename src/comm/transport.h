#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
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

/// An all-to-all of any size, as one rank sees it. The tensors are flat bytes, by rank, and this
/// rank's own are left alone.
struct AllToAll {
  std::vector<at::Tensor> send = {};
  std::vector<at::Tensor> receive = {};
  /// The most that any rank sends to any other.
  int64_t longest = 0;
};

/// A flat, contiguous tensor that goes to another rank, or comes from it.
struct PeerTensor {
  int peer = 0;
  at::Tensor tensor;
};

/// What a rank has moved: bytes of tensors, and in how many calls.
struct Traffic {
  int64_t sent = 0;
  /// The part of `sent` that went to other hosts.
  int64_t between_hosts = 0;
  int64_t received = 0;
  int64_t collectives = 0;

  Traffic operator+(const Traffic& other) const {
    return {sent + other.sent, between_hosts + other.between_hosts, received + other.received,
            collectives + other.collectives};
  }
};

/// Adds up Traffic. Thread-safe.
class TrafficMeter {
 public:
  void add(const Traffic& more) {
    const std::lock_guard lock(mutex_);
    total_ = total_ + more;
  }
  Traffic total() const {
    const std::lock_guard lock(mutex_);
    return total_;
  }

 private:
  mutable std::mutex mutex_;
  Traffic total_;
};

/// The collectives of one group of ranks, over shared memory, Gloo, NCCL or the Mailbox. All ranks
/// make the same calls in one order, each from one thread at a time. Tensors are flat and
/// contiguous, and results are ordered on the current stream.
///
/// A back end need only move an all-to-all. The other collectives are then made of that, a chunk at
/// a time, and sum in rank order and in fp32 at least.
class Transport {
 public:
  /// `capacity` is the most bytes that a rank may send, or be sent, through the buffers at once.
  Transport(int rank, int size, int64_t capacity) : rank_(rank), size_(size), capacity_(capacity) {}
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// All-to-all. Gives what came from each rank, valid until the next call. A tensor that goes to
  /// several ranks takes space in the buffers once.
  std::vector<at::Tensor> exchange(const Transfer& transfer);
  virtual void all_to_all(const AllToAll& parts);
  /// `whole` has an equal slice for each rank. `own` may be this rank's.
  virtual void all_gather(const at::Tensor& whole, const at::Tensor& own);
  /// All-gathers in place. `parts` are by rank, and of any sizes.
  virtual void all_gather_uneven(const std::vector<at::Tensor>& parts);
  virtual void broadcast(const at::Tensor& tensor, int root);
  /// In place: this rank's slice of `whole` gets its sum, and the others anything.
  virtual void reduce_scatter(const at::Tensor& whole);
  /// In place at the root.
  virtual void reduce(const at::Tensor& tensor, int root);
  /// Gives every rank the same bits. `out` may be `own`.
  virtual void all_reduce(const at::Tensor& out, const at::Tensor& own);

  /// Called before any collective, if the ranks are on several hosts. `intra_host`, unless null, is
  /// a transport among this host's ranks, which then carries all that passes between them.
  void set_hosts(const Hosts& hosts, std::unique_ptr<Transport> intra_host);

  Traffic traffic() const { return traffic_.total(); }

 protected:
  /// Copies `pieces` end to end to `offset` bytes into `buffer`, moves `offset` past them, and
  /// gives the copy.
  static at::Tensor pack(const std::vector<at::Tensor>& pieces, const at::Tensor& buffer,
                         int64_t& offset);
  /// `count` equal slices of `whole`, from that of rank `first` on.
  at::Tensor slices(const at::Tensor& whole, int first, int count = 1) const;
  /// Whether the ranks are on several hosts, of which some has several. The same on all ranks.
  bool has_two_levels() const { return two_levels_; }
  /// The traffic of `bytes` that go to `peer`.
  Traffic sending(int peer, int64_t bytes) const;
  /// The traffic of one collective in which each rank sends `bytes` around a ring.
  Traffic around_ring(int64_t bytes) const;
  void count(const Traffic& traffic) { traffic_.add(traffic); }

 private:
  virtual std::vector<at::Tensor> move(const Transfer& transfer) = 0;

  std::vector<at::Tensor> move_on_both(Transfer transfer);
  /// Sends each rank its one of `parts`, and sums what comes into `out`.
  void sum_parts(const at::Tensor& out, const std::vector<at::Tensor>& parts);
  std::vector<at::Tensor> only_at(int root, const at::Tensor& tensor) const;

  const int rank_;
  const int size_;
  const int64_t capacity_;
  /// The ranks of this host; empty if there is no other host.
  std::vector<int> local_ranks_;
  bool two_levels_ = false;
  std::unique_ptr<Transport> intra_host_;
  TrafficMeter traffic_;
};

/// What a PairwiseTransport packs and receives in.
struct TransportBuffers {
  at::Device device;
  int64_t capacity = 0;
  /// Bytes on the device. Where they are undefined or too small, memory is allocated for the call.
  at::Tensor send = {};
  at::Tensor receive = {};
};

/// A Transport on sends and receives, in which a rank waits only for its peers.
class PairwiseTransport : public Transport {
 public:
  PairwiseTransport(int rank, int size, TransportBuffers buffers)
      : Transport(rank, size, buffers.capacity), buffers_(std::move(buffers)) {}

  /// Not collective. Starts all these transfers at once; between two ranks they pair up in order.
  void send_and_receive(const std::vector<PeerTensor>& sends,
                        const std::vector<PeerTensor>& receives);

  void all_to_all(const AllToAll& parts) override;
  /// Bruck's algorithm: each rank sends what it would directly, but in log(size) messages.
  void all_gather(const at::Tensor& whole, const at::Tensor& own) override;
  /// Down a RankTree.
  void broadcast(const at::Tensor& tensor, int root) override;

 private:
  /// No tensor is empty.
  virtual void transfer(const std::vector<PeerTensor>& sends,
                        const std::vector<PeerTensor>& receives) = 0;

  std::vector<at::Tensor> move(const Transfer& transfer) final;
  void transfer_counted(std::vector<PeerTensor> sends, std::vector<PeerTensor> receives);
  at::Tensor with_room(const at::Tensor& buffer, int64_t bytes) const;

  TransportBuffers buffers_;
};

/// Uses the first `Outboxes::bytes_needed(size, capacity)` bytes of the shared memory.
std::unique_ptr<Transport> make_shared_memory_transport(std::shared_ptr<SharedMemory> memory,
                                                        int rank, int size, int64_t capacity,
                                                        const Alarm& alarm);

}  // namespace aliquot
