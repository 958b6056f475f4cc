#pragma once

#include <map>

#include "memory/pool.h"
#include "shard/shards.h"
#include "solver/fetch_order.h"

namespace aliquot {

/// All-gathers units whose shards are on other ranks or offloaded, and prefetches and keeps a few,
/// as a FetchOrder says. Not thread-safe.
class Fetcher {
 public:
  /// With `keeps_all`, a unit stays until the shards change.
  Fetcher(Shards& shards, bool keeps_all);
  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  /// Waits for the parameter's unit, gives all of it, flat, and keeps it until `release`.
  const at::Tensor& acquire(int parameter, bool backward);
  /// Does nothing unless the parameter is acquired.
  void release(int parameter);

  void prefetch_up_to(int64_t bytes) { order_.prefetch_up_to(bytes); }

  /// When the shards change: forgets every unit that is not in use.
  void clear() { order_.clear(); }
  /// Forgets the units that are not in use, unless the policy keeps them until the shards change.
  void end_backward() {
    if (!order_.keeps_all()) clear();
  }

  int64_t bytes() const { return order_.bytes(); }
  int64_t peak_bytes() const { return order_.peak_bytes(); }

 private:
  struct Gathered {
    Pool::Block block;
    at::Tensor values = {};
    /// Until it has arrived: its all-gather, or its copy from a tier if this rank has all of it.
    Sequencer::WorkHandle handle = nullptr;
    std::unique_ptr<Copy> copy = nullptr;
    std::vector<std::shared_ptr<void>> recorded = {};
    /// Where it arrived, which any other stream that uses it must wait for.
    StreamPoint filled{at::kCPU};
  };

  void start(int unit);

  Shards& shards_;
  const Layout& layout_;
  const std::vector<int64_t> block_bytes_;
  Pool pool_;
  std::map<int, Gathered> units_;
  FetchOrder order_;
  std::vector<bool> acquired_;
  /// The streams on which the program has used weights.
  std::vector<c10::Stream> streams_;
};

}  // namespace aliquot
