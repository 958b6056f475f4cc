#pragma once

#include "comm/wire.h"
#include "shard/store.h"

namespace aliquot {

/// What a data group's exchanges go through. Between hosts each byte goes once: all that a host has
/// for a rank on another, or needs from it, passes through one of its ranks (see Hosts::relay).
struct Relay {
  Store& store;
  const Hosts& hosts;
  Wire& wire;
  /// The most bytes of a plane in one exchange.
  int64_t capacity = 0;
  /// Bytes, for use within one exchange and the next: for numbers as they are, and for those in 8
  /// bits that leave and that arrive. Each is there only if the hosts and the policy need it.
  Buffer plain = {};
  Buffer leaving = {};
  Buffer arriving = {};
};

/// Hands out a buffer of bytes from its start.
class Carver {
 public:
  explicit Carver(at::Tensor bytes) : bytes_(std::move(bytes)) {}

  at::Tensor take(int64_t bytes) {
    return bytes_.narrow(0, std::exchange(used_, used_ + bytes), bytes);
  }
  at::Tensor take(int64_t size, at::ScalarType type) {
    return take(size * static_cast<int64_t>(c10::elementSize(type))).view(type);
  }

 private:
  at::Tensor bytes_;
  int64_t used_ = 0;
};

}  // namespace aliquot
