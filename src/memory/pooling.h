// While a CPU model trains, tensors of some size come from an Arena. malloc would map the large
// ones anew at every step, and leave holes between the others.
#pragma once

namespace aliquot {

/// Tensors are pooled while one lives and no Unpooled does. A Meter comes before both. Thread-safe.
class Pooling {
 public:
  Pooling();
  Pooling(const Pooling&) = delete;
  Pooling& operator=(const Pooling&) = delete;
  ~Pooling();

  /// Hands back the pages that the last few steps have not needed.
  static void end_step();
  /// Hands back all that are free.
  static void trim();
  /// For an allocator that is to come before the pool, and so must be put in place after it.
  static void install();
};

/// For tensors whose pages must stay untouched until they are written.
class Unpooled {
 public:
  Unpooled();
  Unpooled(const Unpooled&) = delete;
  Unpooled& operator=(const Unpooled&) = delete;
  ~Unpooled();
};

}  // namespace aliquot
