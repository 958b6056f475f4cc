#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <utility>

namespace aliquot {

/// Bytes that are in use now, and the most that were.
struct PageCount {
  int64_t live = 0;
  int64_t peak = 0;
};

/// The CPU allocator's metering mode: each block has pages of its own. Freed pages are cached for
/// the next requests, but only while the cache and the live blocks together stay near the live
/// blocks' peak. So the process's resident size is that peak and little more. Not thread-safe.
class MeteredPages {
 public:
  /// A block of `bytes`, a multiple of the page size, that `count` is charged for until it is
  /// freed. `count` may be null. Gives null if the kernel refuses.
  void* take(int64_t bytes, std::shared_ptr<PageCount> count);
  /// A block for a thread that has no part in a metered pass. It shows in no figure but
  /// `other_threads_bytes`.
  void* take_for_other_thread(int64_t bytes);
  bool owns(void* data) const { return blocks_.contains(data); }
  void give_back(void* data, bool may_cache);

  /// Empties the cache, and lowers the peaks that bound it to what is live now.
  void release_cache();
  /// The peak of all blocks from `take` since the last call, whether charged or not.
  int64_t take_recent_peak() { return std::exchange(recent_peak_, all_.live); }
  int64_t cached_bytes() const { return cached_bytes_; }
  int64_t other_threads_bytes() const { return other_threads_bytes_; }

 private:
  struct Block {
    int64_t bytes;
    std::shared_ptr<PageCount> count;
    bool of_other_thread = false;
  };

  /// How far `coming` more bytes would take the mapped pages beyond a peak.
  int64_t overshoot(int64_t coming) const;
  /// Unmaps cached blocks until `coming` more bytes would not overshoot, or none is left.
  void evict(int64_t coming);

  /// From the smallest cached run that is large enough, or else new. Null if the kernel refuses.
  std::byte* pages_for(int64_t bytes);
  void cache(std::byte* data, int64_t bytes);
  void uncache(std::byte* data);

  std::unordered_map<void*, Block> blocks_;
  /// The cached runs of pages, of which no two touch: their sizes by address, and by size.
  std::map<std::byte*, int64_t> cache_;
  std::set<std::pair<int64_t, std::byte*>> by_size_;
  int64_t cached_bytes_ = 0;
  int64_t other_threads_bytes_ = 0;
  /// The blocks that are charged to any count.
  PageCount charged_;
  /// All blocks from `take`. The peak rises only as a charged one is taken.
  PageCount all_;
  int64_t recent_peak_ = 0;
};

}  // namespace aliquot
