#pragma once

#include <list>
#include <thread>

#include "base/extents.h"
#include "base/home_process.h"
#include "internals/streams.h"
#include "memory/buffer.h"
#include "memory/tier.h"

namespace aliquot {

/// One fixed buffer, made at its first use, through which offloaded bytes pass. A block that is
/// being written back is free once that is done, which is what limits writing behind. Thread-safe.
class Staging {
 public:
  struct Block {
    at::Tensor bytes;
    Range place = {};
    /// The block's own memory, if all of the buffer was in use. Waiting for another thread could
    /// deadlock.
    Buffer overflow = {};
  };

  /// The buffer is on `device`. If that is the CPU and `far` is not, it is pinned for `far`.
  /// Each of `threads` threads that hold blocks at once has `capacity` bytes of it.
  Staging(std::shared_ptr<Ledger> ledger, at::Device device, at::Device far, int64_t capacity,
          int threads = 1)
      : ledger_(std::move(ledger)),
        device_(device),
        far_(far),
        capacity_(capacity),
        parts_(threads) {}

  int64_t capacity() const { return capacity_; }

  /// A block for these bytes of an allocation, aligned as they are, so that direct I/O needs no
  /// bounce buffer.
  Block take(Range bytes);
  /// The block is free again once `write`, which may be null, and the current stream are done.
  void give_back(Block block, std::unique_ptr<Copy> write);
  /// Waits for all that is being written back, and throws what went wrong.
  void drain();
  /// Frees the buffer until it is next needed. No block may be out.
  void shrink();

 private:
  struct Returned {
    Block block;
    StreamPoint last_use;
    std::unique_ptr<Copy> write;
  };

  /// The bytes that one thread takes its blocks from. Threads that shared would fragment them.
  struct Part {
    Extents unused;
    std::thread::id holder;
    int blocks_out = 0;
  };

  Part& own_part();
  Part& part_of(const Block& block) { return parts_[block.place.begin / capacity_]; }
  Buffer make_buffer(int64_t bytes) const;
  void reclaim(std::list<Returned>::iterator returned);

  HomeProcess home_;
  std::shared_ptr<Ledger> ledger_;
  at::Device device_;
  at::Device far_;
  int64_t capacity_;
  std::mutex mutex_;
  Buffer buffer_;
  std::vector<Part> parts_;
  /// No stream uses the `unused` bytes after this point. They may go to another thread than the
  /// one that freed them.
  StreamPoint reclaimed_{at::kCPU};
  std::list<Returned> returned_;
};

}  // namespace aliquot
