// Places to keep bytes that the device has no room for: the host's memory, and a disk.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>

#include "memory/ledger.h"

namespace aliquot {

/// A copy to or from a tier that has been started. It keeps its tensor alive, and waits when it is
/// destroyed.
class Copy {
 public:
  virtual ~Copy() = default;
  virtual bool done() const = 0;
  /// After it, the calling thread's stream may use the tensor. Throws what went wrong.
  virtual void wait() = 0;
};

/// Bytes in a tier, which read as zeros until they are written. Copies that touch the same bytes
/// take effect in the order in which they were started. Tensors are contiguous, on any device.
/// Thread-safe.
class Room {
 public:
  virtual ~Room() = default;
  [[nodiscard]] virtual std::unique_ptr<Copy> write(int64_t offset, at::Tensor from) = 0;
  [[nodiscard]] virtual std::unique_ptr<Copy> read(int64_t offset, at::Tensor into) = 0;
  /// The bytes themselves, once earlier copies are done, if the CPU can work on them in place.
  virtual at::Tensor on_cpu(Range /*bytes*/) { return {}; }
};

/// Thread-safe. Its rooms may outlive it.
class Tier {
 public:
  virtual ~Tier() = default;
  /// Throws, naming the place and the bytes, if there is no room.
  virtual std::unique_ptr<Room> reserve(Kind kind, int64_t bytes) = 0;
  /// Makes sure now, where that can be done, that rooms of `bytes` in all will fit. Throws as
  /// above.
  virtual void set_aside(int64_t /*bytes*/) {}
  /// Bytes a second, the mean of reading and writing. Measured on the first call.
  virtual double bandwidth() = 0;
};

}  // namespace aliquot
