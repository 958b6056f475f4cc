// While a CPU model trains, tensors of some size come from an Arena. malloc would map the large
// ones anew at every step, and leave holes between the others.
#pragma once

namespace aliquot {

/// Turns the CPU allocator's arena on while it lives; allocator.h has the rules. Thread-safe.
class Pooling {
 public:
  Pooling();
  Pooling(const Pooling&) = delete;
  Pooling& operator=(const Pooling&) = delete;
  ~Pooling();

  /// Hands back the arena's pages that the last few steps have not needed.
  static void end_step();
  /// Hands back all of the arena's free pages.
  static void trim();
};

/// Turns the arena off while it lives, for tensors whose pages must stay untouched until written.
class Unpooled {
 public:
  Unpooled();
  Unpooled(const Unpooled&) = delete;
  Unpooled& operator=(const Unpooled&) = delete;
  ~Unpooled();
};

}  // namespace aliquot
