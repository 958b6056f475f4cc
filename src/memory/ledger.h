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
      return *this;
    }
    ~Entry() {
      if (ledger_) ledger_->add(kind_, -bytes_);
    }

   private:
    friend Ledger;
    std::shared_ptr<Ledger> ledger_;
    Kind kind_ = Kind::kBuffers;
    int64_t bytes_ = 0;
  };

  [[nodiscard]] Entry record(Kind kind, int64_t bytes) {
    Entry entry;
    entry.ledger_ = shared_from_this();
    entry.kind_ = kind;
    entry.bytes_ = bytes;
    add(kind, bytes);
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

 private:
  void add(Kind kind, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    held_[kind] += bytes;
    peak_ = std::max(peak_, held_.total());
  }

  mutable std::mutex mutex_;
  Footprint held_;
  int64_t peak_ = 0;
};

}  // namespace aliquot
