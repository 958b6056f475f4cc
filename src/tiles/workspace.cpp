#include "tiles/workspace.h"

#include "base/error.h"
#include "dispatch/out_of_memory.h"
#include "memory/meter.h"
#include "tiles/session.h"

namespace aliquot::tiles {
namespace {

/// With no budget, pages beyond this many tiles go to the tier, if there is one.
constexpr int64_t kUnbudgetedTiles = 16;
/// Recomputing with no budget keeps this share of the pages.
constexpr int64_t kRecomputedDivisor = 3;
/// A dry run gives up sooner, so that the passes after it have a margin.
constexpr double kMostRecomputationsMeasured = 6;
constexpr double kMostRecomputations = 48;
/// The allocator may cache this share of the room.
constexpr int64_t kIdleDivisor = 4;

}  // namespace

int64_t Workspace::excess(int64_t coming) const {
  if (!bounds.free_bytes && recomputes) {
    return cache.evictable_bytes() - more_cache_ -
           std::max(kCachedTiles * tile_bytes, cache.stored_bytes() / kRecomputedDivisor);
  }
  if (!bounds.free_bytes)
    return cache.has_tier() ? cache.bytes() - kUnbudgetedTiles * tile_bytes : -INT32_MAX;
  const int64_t wanted = std::max(kReservedTiles * tile_bytes, coming + tile_bytes);
  return std::min(
      wanted - bounds.free_bytes(),
      cache.evictable_bytes() - (has_given_up_ ? 0 : kCachedTiles * tile_bytes + more_cache_));
}

void Workspace::make_room(int64_t bytes) {
  if (measuring_ && may_give_up && !cache.has_tier() &&
      bounds.free_bytes() + cache.evictable_bytes() < bytes + least_bytes() - working_bytes())
    has_given_up_ = true;
  const int64_t over = excess(bytes);
  spare_ = (over > 0 ? cache.evict(over) : 0) - over;
  cache.write_ahead(tile_bytes - spare_);
}

void Workspace::leave_room(int64_t bytes) {
  if (cache.evictable_bytes() == 0) return;
  const std::unique_lock lock(Session::mutex(), std::try_to_lock);
  const Unintercepted plain;
  if (lock) make_room(bytes);
}

bool Workspace::skips(int64_t bytes, const std::string& what) {
  if (bytes <= bounds.most_run) return false;
  skipped = std::max(skipped, {bytes, what});
  demand_ = bytes;
  return true;
}

void Workspace::run_whole(int64_t copied, const std::function<void()>& kernel) {
  if (!bounds.run_kernel || copied <= tile_bytes) return kernel();
  const int64_t bytes = copied + bounds.run_kernel(kernel);
  demand_ = std::max(demand_.load(), bytes);
}

void Workspace::prefetch(const PagePtr& page) {
  const int64_t bytes = cache.expect(page);
  if (bytes == 0) return;
  if (spare_ < bytes) spare_ += cache.evict_unused(bytes - spare_);
  if (spare_ < bytes) return;
  spare_ -= bytes;
  cache.start_reading(page);
}

void Workspace::require(int64_t bytes, const std::function<std::string()>& what) {
  demand_ = std::max(demand_.load(), bytes);
  if (bytes > bounds.most) refuse(bytes, what());
}

void Workspace::refuse(int64_t bytes, const std::string& what) const {
  ++out_of_memory_count;
  fail(what, ", and needs ", format_bytes(bytes), " at once", bounds.advice(bytes));
}

void Workspace::release_idle_memory() const {
  if (Meter::cached_bytes() > bounds.most / kIdleDivisor) Meter::release_cached_pages();
}

int64_t Workspace::relieve(int64_t bytes) {
  const std::unique_lock lock(Session::mutex(), std::try_to_lock);
  if (!lock) return 0;
  const Unintercepted plain;
  return cache.evict(bytes);
}

bool Workspace::note_thrashing(double times) {
  const bool may_grow = measuring_ || !bounds.free_bytes;
  if (times <= (may_grow ? kMostRecomputationsMeasured : kMostRecomputations)) return false;
  if (may_grow) {
    const int64_t grown = std::max(more_cache_, cache.evictable_bytes()) * 5 / 4 + tile_bytes;
    const int64_t added = grown + kCachedTiles * tile_bytes - cache.evictable_bytes();
    if (measuring_ && may_give_up && added > bounds.free_bytes()) return has_given_up_ = true;
    more_cache_ = grown;
    require(more_cache_, [] { return "with no offload_dir=, tiles must stay in memory"; });
    return true;
  }
  ++out_of_memory_count;
  fail("this batch does not fit: so few of its tiles stay in memory that ", *Session::origin(),
       " has computed some of them ", kMostRecomputations,
       " times over. Give offload_dir=, so that they can wait on a disk, or more memory. The "
       "gradients may be incomplete, so call zero_grad() before going on");
}

void Workspace::set_measuring(bool measuring) {
  measuring_ = measuring;
  if (!measuring) return;
  more_cache_ = 0;
  has_given_up_ = false;
  skipped = {};
  demand_ = 0;
}

}  // namespace aliquot::tiles
