#pragma once

#include <deque>

#include "memory/buffer.h"

namespace aliquot {

/// Blocks of bytes that are used again, so that a steady step allocates none. Not thread-safe.
class Pool {
 public:
  /// Gives its block back on destruction, so it must not outlive the pool.
  using Block = std::shared_ptr<const at::Tensor>;

  Pool(std::shared_ptr<Ledger> ledger, at::Device device)
      : ledger_(std::move(ledger)), device_(device) {}

  /// A block of at least `bytes` and, unless it must be `exact`, under twice that.
  Block take(int64_t bytes, bool exact) {
    Slot* best = nullptr;
    for (Slot& slot : slots_) {
      const int64_t size = slot.buffer.tensor.numel();
      if (slot.taken || size < bytes || size > (exact ? bytes : 2 * bytes - 1)) continue;
      if (best == nullptr || size < best->buffer.tensor.numel()) best = &slot;
    }
    if (best == nullptr) {
      best =
          &slots_.emplace_back(Slot{allocate(*ledger_, Kind::kBuffers, bytes, at::kByte, device_)});
    }
    best->taken = true;
    return {&best->buffer.tensor, [best](const at::Tensor*) { best->taken = false; }};
  }

 private:
  struct Slot {
    Buffer buffer;
    bool taken = false;
  };

  std::shared_ptr<Ledger> ledger_;
  at::Device device_;
  std::deque<Slot> slots_;
};

}  // namespace aliquot
