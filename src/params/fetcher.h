#pragma once

#include <map>

#include "memory/pool.h"
#include "shard/shards.h"
#include "solver/fetch_order.h"

namespace aliquot {

/// Gathers units whose shards are on other ranks or offloaded, and keeps a few, as a FetchOrder
/// says. Not thread-safe.
class Fetcher {
 public:
  explicit Fetcher(Shards& shards);
  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  /// Waits for the parameter's unit, and keeps it until `release`. Gives the whole, flat parameter.
  at::Tensor acquire(int parameter, bool backward);
  void release(int parameter) { order_.unpin(parameter); }

  /// When the shards change: forgets every unit that is not in use.
  void clear() { order_.clear(); }
  /// The same, unless the policy is to keep them until then.
  void end_backward() {
    if (!order_.keeps_all()) clear();
  }

  int64_t bytes() const { return order_.bytes(); }
  int64_t peak_bytes() const { return order_.peak_bytes(); }

 private:
  struct Gathered {
    Pool::Block block;
    at::Tensor values = {};
    /// From the other ranks, or from a tier if it is all on this one.
    Sequencer::Ticket ticket = nullptr;
    std::unique_ptr<Copy> copy = nullptr;
    std::vector<std::shared_ptr<void>> recorded = {};
    /// Once it has been waited for: another stream must come after this.
    StreamPoint filled{at::kCPU};
  };

  void start(int unit);
  void note_stream();

  Shards& shards_;
  const Layout& layout_;
  const std::vector<int64_t> block_bytes_;
  Pool pool_;
  std::map<int, Gathered> units_;
  FetchOrder order_;
  /// All on which the program has used weights.
  std::vector<c10::Stream> streams_;
};

}  // namespace aliquot
