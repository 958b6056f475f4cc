// Where offloaded bytes are kept: the host's memory, or a disk.
#pragma once

#include <ATen/core/Tensor.h>

#include "memory/ledger.h"

namespace aliquot {

/// A copy to or from a tier that has been started. It keeps its tensor alive, and waits when it is
/// destroyed.
class Copy {
 public:
  virtual ~Copy() = default;
  virtual bool done() const = 0;
  /// Afterwards the calling thread's stream may use the tensor. Throws what went wrong.
  virtual void wait() = 0;
};

/// Bytes in a tier, which read as zeros until they are written. Copies that touch the same bytes
/// take effect in the order in which they were started. Tensors are contiguous, on any device.
/// Thread-safe.
class Allocation {
 public:
  virtual ~Allocation() = default;
  /// Starts a copy of `tensor` to the bytes from `offset` on or, unless `writing`, from them.
  [[nodiscard]] virtual std::unique_ptr<Copy> start(bool writing, int64_t offset,
                                                    at::Tensor tensor) = 0;
  [[nodiscard]] auto write(int64_t offset, at::Tensor from) {
    return start(true, offset, std::move(from));
  }
  [[nodiscard]] auto read(int64_t offset, at::Tensor into) {
    return start(false, offset, std::move(into));
  }
  /// The bytes themselves, once earlier copies are done, if the CPU can work on them in place.
  virtual at::Tensor on_cpu(Range /*bytes*/) { return {}; }
};

/// One place to offload to. Thread-safe. Its allocations may outlive it.
class Tier {
 public:
  virtual ~Tier() = default;
  /// Throws, naming the place and the bytes, if they do not fit.
  virtual std::unique_ptr<Allocation> reserve(Kind kind, int64_t bytes) = 0;
  /// Makes sure now, where that can be done, that allocations of `bytes` in all will fit. Throws as
  /// `reserve` does.
  virtual void set_aside(int64_t /*bytes*/) {}
  /// Bytes a second, the mean of reading and writing. Measured on the first call.
  double bandwidth();

 private:
  /// The flat tensor that `bandwidth` copies to the tier and back.
  virtual at::Tensor make_test_buffer() const = 0;

  std::once_flag measured_;
  double bandwidth_ = 0;
};

}  // namespace aliquot
