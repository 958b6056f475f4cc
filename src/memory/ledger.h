#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/kinds.h"

namespace aliquot {

/// Counts every byte that one model's engine holds. Thread-safe.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  struct Release {
    void operator()(Ledger* ledger) const { ledger->add(kind, -bytes, in_tensor); }

    std::shared_ptr<Ledger> keep_alive;
    Kind kind;
    int64_t bytes;
    bool in_tensor;
  };
  /// Its bytes are counted for as long as it lives.
  using Entry = std::unique_ptr<Ledger, Release>;

  /// `in_tensor` says that torch's allocator made the bytes, so that a Meter sees them too.
  [[nodiscard]] Entry record(Kind kind, int64_t bytes, bool in_tensor = false) {
    Entry entry(this, {shared_from_this(), kind, bytes, in_tensor});
    add(kind, bytes, in_tensor);
    return entry;
  }

  Footprint held() const {
    const std::lock_guard lock(mutex_);
    return held_;
  }

  int64_t peak() const { return peak_; }
  /// The part of `held` that was recorded as `in_tensor`.
  int64_t in_tensors() const { return in_tensors_; }

 private:
  void add(Kind kind, int64_t bytes, bool in_tensor) {
    const std::lock_guard lock(mutex_);
    in_tensors_ += in_tensor ? bytes : 0;
    held_[kind] += bytes;
    peak_ = std::max(peak_.load(), held_.total());
  }

  mutable std::mutex mutex_;
  Footprint held_;
  std::atomic<int64_t> peak_ = 0;
  std::atomic<int64_t> in_tensors_ = 0;
};

}  // namespace aliquot
