#pragma once

#include <map>
#include <unordered_map>

#include "memory/pool.h"
#include "shard/shards.h"

namespace aliquot {

/// Gathers units whose shards are on other ranks or offloaded, and keeps a few.
///
/// It learns which parameter follows which, and fetches ahead along that chain. A wrong guess costs
/// traffic and never a result. Not thread-safe.
class Fetcher {
 public:
  explicit Fetcher(Shards& shards);

  /// Waits for the parameter's unit, and keeps it until `release`. Gives the whole, flat parameter.
  at::Tensor acquire(int parameter, bool backward);
  void release(int parameter);

  /// When the shards change: forgets every unit that is not in use.
  void clear();
  /// The same, unless the policy is to keep them until then.
  void end_backward();

  int64_t bytes() const { return bytes_; }
  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Gathered {
    Pool::Block block;
    at::Tensor values = {};
    /// From the other ranks, or from a tier if it is all on this one.
    Sequencer::Ticket ticket = nullptr;
    std::unique_ptr<Copy> copy = nullptr;
    int users = 0;
    int64_t last_used = 0;
  };
  /// A parameter, and whether it was in backward. -1 stands for the start and the end.
  using Use = int32_t;

  bool keeps_all() const { return budget_ == INT64_MAX; }
  static uint64_t link(Use before, Use last);
  void record(Use use);
  std::vector<int> upcoming(int unit) const;
  void make_room(const std::vector<int>& wanted);
  void start(int unit);
  void evict(int unit);

  Shards& shards_;
  const Layout& layout_;
  const int64_t budget_;
  const std::vector<int64_t> block_bytes_;
  Pool pool_;
  std::map<int, Gathered> units_;
  int64_t bytes_ = 0;
  int64_t peak_bytes_ = 0;
  int64_t clock_ = 0;

  std::unordered_map<uint64_t, Use> successors_;
  Use before_ = -1;
  Use last_ = -1;
};

}  // namespace aliquot
