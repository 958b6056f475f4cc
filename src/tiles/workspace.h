#pragma once

#include <functional>

#include "tiles/page_cache.h"
#include "tiles/progress.h"
#include "tiles/sharding.h"

namespace aliquot::tiles {

/// The memory that one model's tiles are computed and cached in. Its methods need a Session, unless
/// they say otherwise. Tiled tensors keep it alive.
class Workspace : public std::enable_shared_from_this<Workspace> {
 public:
  /// A sweep's tiles are as large as this many times `tile_bytes` allows, for all that they need.
  static constexpr int64_t kWorkingTiles = 4;
  /// What is kept free beside the pages: a sweep may start another, to compute a stored tile.
  static constexpr int64_t kReservedTiles = 6;
  /// The least that pages are given.
  static constexpr int64_t kCachedTiles = 3;

  /// How a budget bounds it.
  struct Bounds {
    /// What the pass may still allocate; negative if it is over.
    std::function<int64_t()> free_bytes = nullptr;
    /// The most that one tile of an operator could ever be given.
    int64_t most = INT64_MAX;
    /// A dry run skips an operator that needs more, and goes on to learn what budget would do.
    int64_t most_run = INT64_MAX;
    /// The end of the error for an operator whose tile takes so many bytes.
    std::function<std::string(int64_t)> advice = nullptr;
    /// In a dry run: runs the kernel of an undivided operator, and gives what it allocated at once.
    std::function<int64_t(const std::function<void()>&)> run_kernel = nullptr;
  };

  /// `tier` is where pages go when memory is full, and may be null.
  Workspace(at::Device device, std::shared_ptr<Tier> tier, bool prints_progress)
      : device(device), cache(std::move(tier)), progress(prints_progress) {}

  int64_t working_bytes() const { return kWorkingTiles * tile_bytes; }
  /// What tiling needs beside the ordinary tensors.
  int64_t least_bytes() const { return (kReservedTiles + kCachedTiles) * tile_bytes + more_cache_; }

  /// The largest tensor that stays ordinary though it is not the model's, or is only allocated. The
  /// bounds are measured, and ranks that share a sample must decide alike.
  int64_t largest_bare() const {
    return context && bounds.free_bytes ? working_bytes() : bounds.most / 4;
  }
  /// Whether pages that can be computed again are dropped when there are too many.
  bool drops_pages() const { return !cache.has_tier() && (bounds.free_bytes || recomputes); }

  /// Evicts pages until `bytes` and the reserve are free, as far as it can.
  void make_room(int64_t bytes = 0);
  /// The same before an operator that runs whole. Needs no Session, and waits for none.
  void leave_room(int64_t bytes);
  /// Starts to read a page from the tier, if there is room beside those that are in use.
  void prefetch(const PagePtr& page);
  /// Throws unless `bytes` could be had at once. `what` is the subject of the message.
  void require(int64_t bytes, const std::function<std::string()>& what);
  /// Throws that error, with the smallest budget that would do.
  [[noreturn]] void refuse(int64_t bytes, const std::string& what) const;
  /// Whether there is room for `bytes` more of pages that could not be computed again.
  bool can_keep(int64_t bytes) const {
    return cache.has_tier() || cache.bytes() - cache.evictable_bytes() + bytes <= bounds.most / 4;
  }
  /// Runs an undivided operator's `kernel`. Whole copies of its operands take `copied` bytes.
  void run_whole(int64_t copied, const std::function<void()>& kernel);
  /// Whether to skip an operator that needs `bytes` at once. `what` is as for `require`.
  bool skips(int64_t bytes, const std::string& what);
  /// Frees `bytes` if it can, and gives how many it freed. Needs no Session, and waits for none.
  int64_t relieve(int64_t bytes);
  /// Pages fill whatever is free. Once they have gone, the CPU's allocator must not keep their
  /// memory from the program's arrays, such as its next batch. Needs no Session.
  void release_idle_memory() const;

  /// A node has been computed `times` over for one operator, as its pages do not stay in memory.
  /// Throws if that is hopeless. Gives true if the cache has grown instead.
  bool note_thrashing(double times);
  /// While `measuring`, the cache grows beyond the bounds rather than thrash, and `least_bytes`
  /// follows. Turning it on forgets what was measured before.
  void set_measuring(bool measuring);

  /// Whether a dry run has given up: its pages did not fit, and those that it has dropped now read
  /// as zeros. It cannot stop instead, as other ranks would wait for it.
  bool has_given_up() const { return has_given_up_; }
  /// The most that was asked for at once since the last call. Thread-safe.
  int64_t take_demand() { return demand_.exchange(0); }

  const at::Device device;
  /// Larger results are tiled. Set between passes, as are the bounds.
  int64_t tile_bytes = 0;
  Bounds bounds;
  /// Null without context parallelism.
  std::shared_ptr<ContextGroup> context;
  /// With no budget: whether most pages are dropped and computed again; and whether memory matters
  /// so little that all matmuls and convolutions are stored.
  bool recomputes = false;
  bool stores_products = false;
  /// Whether the next dry run may give up, and not grow beyond the bounds.
  bool may_give_up = false;
  PageCache cache;
  Progress progress;
  /// What the largest operator that was skipped needs, and what it is.
  std::pair<int64_t, std::string> skipped;
  /// See Stats.
  std::atomic<int64_t> divided_operators = 0;
  std::atomic<int64_t> undivided_operators = 0;
  std::atomic<int64_t> computed_tiles = 0;

 private:
  /// How far the pages are over what they may take; negative if there is room.
  int64_t excess(int64_t coming) const;

  bool measuring_ = false;
  bool has_given_up_ = false;
  int64_t more_cache_ = 0;
  /// What `prefetch` may allocate before it must evict.
  int64_t spare_ = 0;
  std::atomic<int64_t> demand_ = 0;
};

}  // namespace aliquot::tiles
