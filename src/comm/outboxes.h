#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/alarm.h"

namespace aliquot {

/// The protocol by which ranks exchange bytes through shared memory. In each exchange every rank
/// fills its outbox, publishes it, and may then read all others' until it next publishes.
///
/// Each rank has two outboxes and takes turns with them. One counter a rank is enough: whoever has
/// published exchange k has finished reading exchange k - 1, whose outboxes are the next to be
/// filled.
class Outboxes {
 public:
  static int64_t bytes_needed(int size, int64_t capacity);

  /// `memory` is zeroed, aligned to a cache line, and the same on all ranks.
  Outboxes(std::byte* memory, int rank, int size, int64_t capacity, const Alarm& alarm)
      : memory_(memory), rank_(rank), size_(size), capacity_(capacity), alarm_(alarm) {}

  int64_t capacity() const { return capacity_; }

  /// Where to put what the next exchange sends.
  std::byte* outbox() const { return contents(rank_, published_ + 1); }
  /// Says that what `peer` should read starts at `offset` in the outbox.
  void address(int peer, int64_t offset) const { offsets(rank_, published_ + 1)[peer] = offset; }
  /// Waits until all ranks have published. Throws once the alarm is raised.
  void publish();
  /// What `peer` addressed to this rank in the last exchange.
  const std::byte* from(int peer) const;

 private:
  uint32_t* counter(int rank) const;
  int64_t* offsets(int rank, uint32_t exchange) const;
  std::byte* contents(int rank, uint32_t exchange) const;

  std::byte* memory_;
  int rank_;
  int size_;
  int64_t capacity_;
  const Alarm& alarm_;
  uint32_t published_ = 0;
};

}  // namespace aliquot
