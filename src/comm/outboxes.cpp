#include "comm/outboxes.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>

#include "base/sizes.h"

namespace aliquot {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr timespec kAlarmPeriod{0, 50'000'000};

int64_t table_bytes(int size) {
  return round_up(size * int64_t{sizeof(int64_t)}, kCacheLine);
}

int64_t outbox_bytes(int size, int64_t capacity) {
  return table_bytes(size) + round_up(capacity, kCacheLine);
}

}  // namespace

int64_t Outboxes::bytes_needed(int size, int64_t capacity) {
  return size * (kCacheLine + 2 * outbox_bytes(size, capacity));
}

uint32_t* Outboxes::counter(int rank) const {
  return reinterpret_cast<uint32_t*>(memory_ + rank * kCacheLine);
}

int64_t* Outboxes::offsets(int rank, uint32_t exchange) const {
  const int64_t index = int64_t{2} * rank + exchange % 2;
  return reinterpret_cast<int64_t*>(memory_ + size_ * kCacheLine +
                                    index * outbox_bytes(size_, capacity_));
}

std::byte* Outboxes::contents(int rank, uint32_t exchange) const {
  return reinterpret_cast<std::byte*>(offsets(rank, exchange)) + table_bytes(size_);
}

void Outboxes::publish() {
  const uint32_t before = published_++;
  std::atomic_ref(*counter(rank_)).store(published_, std::memory_order_release);
  // std::atomic's own waiting does not reach other processes.
  ::syscall(SYS_futex, counter(rank_), FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  for (int peer = 0; peer < size_; ++peer) {
    while (std::atomic_ref(*counter(peer)).load(std::memory_order_acquire) == before) {
      alarm_.check();
      ::syscall(SYS_futex, counter(peer), FUTEX_WAIT, before, &kAlarmPeriod, nullptr, 0);
    }
  }
}

const std::byte* Outboxes::from(int peer) const {
  return contents(peer, published_) + offsets(peer, published_)[rank_];
}

}  // namespace aliquot
