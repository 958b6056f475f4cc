#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "base/kinds.h"

namespace aliquot {

/// Counts every byte that one model's engine holds. Thread-safe.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  /// Its bytes are counted for as long as it lives.
  class Entry {
   public:
    Entry() = default;
    Entry(Entry&& other) noexcept = default;
    Entry& operator=(Entry&& other) noexcept {
      std::swap(ledger_, other.ledger_);
      std::swap(kind_, other.kind_);
      std::swap(bytes_, other.bytes_);
      std::swap(in_tensor_, other.in_tensor_);
      return *this;
    }
    ~Entry() {
      if (ledger_) ledger_->add(kind_, -bytes_, in_tensor_);
    }

   private:
    friend Ledger;
    std::shared_ptr<Ledger> ledger_;
    Kind kind_ = Kind::kBuffers;
    int64_t bytes_ = 0;
    bool in_tensor_ = false;
  };

  /// `in_tensor` says that torch's allocator made the bytes, so that a Meter sees them too.
  [[nodiscard]] Entry record(Kind kind, int64_t bytes, bool in_tensor = false) {
    Entry entry;
    entry.ledger_ = shared_from_this();
    entry.kind_ = kind;
    entry.bytes_ = bytes;
    entry.in_tensor_ = in_tensor;
    add(kind, bytes, in_tensor);
    return entry;
  }

  Footprint held() const {
    const std::lock_guard lock(mutex_);
    return held_;
  }

  int64_t peak() const {
    const std::lock_guard lock(mutex_);
    return peak_;
  }

  int64_t in_tensors() const {
    const std::lock_guard lock(mutex_);
    return in_tensors_;
  }

 private:
  void add(Kind kind, int64_t bytes, bool in_tensor) {
    const std::lock_guard lock(mutex_);
    in_tensors_ += in_tensor ? bytes : 0;
    held_[kind] += bytes;
    peak_ = std::max(peak_, held_.total());
  }

  mutable std::mutex mutex_;
  Footprint held_;
  int64_t peak_ = 0;
  int64_t in_tensors_ = 0;
};

}  // namespace aliquot
