#pragma once

#include "memory/buffer.h"

namespace aliquot {

/// Memory that a weight has moved out of while a NumPy array may still show it. A write there would
/// not reach the weight, so it is watched for one.
class LeftMemory {
 public:
  LeftMemory() = default;
  explicit LeftMemory(Buffer buffer) : buffer_(std::move(buffer)) { accept_changes(); }

  /// Undefined if there is none.
  const at::Tensor& tensor() const { return buffer_.tensor; }
  /// Whether it has changed since it was left, or since the last call.
  bool accept_changes() {
    if (!tensor().defined()) return false;
    const uint64_t before = std::exchange(checksum_, checksum_of(tensor()));
    return before != checksum_;
  }
  Buffer take() { return std::exchange(buffer_, {}); }

 private:
  Buffer buffer_;
  uint64_t checksum_ = 0;
};

}  // namespace aliquot
