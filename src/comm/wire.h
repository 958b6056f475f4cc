#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <vector>

#include "base/hosts.h"
#include "comm/alarm.h"
#include "comm/segment.h"

namespace aliquot {

/// One exchange, as one rank sees it. Tensors are flat, contiguous and of `type`; lists are by
/// rank.
struct Transfer {
  Transfer(int size, at::ScalarType type) : type(type), send(size), counts(size), into(size) {}

  at::ScalarType type;
  /// The pieces for each rank, which arrive joined.
  std::vector<std::vector<at::Tensor>> send;
  /// How many elements come from each rank.
  std::vector<int64_t> counts;
  /// Where they should go. Left undefined, they stay in the wire's buffers.
  std::vector<at::Tensor> into;
};

/// Bytes of tensors that a rank has moved.
struct Traffic {
  int64_t sent = 0;
  /// Of those.
  int64_t between_hosts = 0;
  int64_t received = 0;

  Traffic operator+(const Traffic& other) const {
    return {sent + other.sent, between_hosts + other.between_hosts, received + other.received};
  }
};

/// Moves tensors between ranks through fixed buffers. Only the worker thread uses it.
class Wire {
 public:
  virtual ~Wire() = default;

  /// Collective. Gives what came from each rank, valid until the next exchange and ordered on the
  /// current stream. A tensor that goes to several ranks takes room in the buffers once.
  std::vector<at::Tensor> exchange(const Transfer& transfer);

  /// Before any exchange, where the ranks are on several hosts. `shortcut` is a wire among the
  /// ranks of this one, which then carries all that passes between them; or null.
  void span(const Hosts& hosts, int rank, std::unique_ptr<Wire> shortcut);

  Traffic traffic() const { return {sent_, sent_between_hosts_, received_}; }

 protected:
  /// Copies `pieces` end to end to `offset` bytes into `buffer`, moves `offset` past them, and
  /// gives the copy.
  static at::Tensor pack(const std::vector<at::Tensor>& pieces, const at::Tensor& buffer,
                         int64_t& offset);

 private:
  virtual std::vector<at::Tensor> move(const Transfer& transfer) = 0;

  std::vector<at::Tensor> move_on_two_wires(Transfer transfer);

  /// Empty on one host.
  std::vector<int> mates_;
  std::unique_ptr<Wire> shortcut_;
  std::atomic<int64_t> sent_ = 0;
  std::atomic<int64_t> sent_between_hosts_ = 0;
  std::atomic<int64_t> received_ = 0;
};

/// Uses the first `Outboxes::bytes_needed(size, capacity)` bytes of `segment`.
std::unique_ptr<Wire> make_shared_wire(std::shared_ptr<Segment> segment, int rank, int size,
                                       int64_t capacity, const Alarm& alarm);

}  // namespace aliquot
