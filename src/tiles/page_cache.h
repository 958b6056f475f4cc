#pragma once

#include <map>

#include "memory/tier.h"
#include "tiles/box.h"

namespace aliquot::tiles {

/// A piece of a stored node: the unit that goes to a tier and comes back. Only a PageCache changes
/// it. It is *missing* if it is neither in memory nor in the tier.
struct Page {
  bool is_missing() const { return !data.defined() && !allocation; }

  at::Tensor data;
  /// Count it while it is in memory, in the first tier, and anywhere.
  Ledger::Entry entry;
  Ledger::Entry in_tier;
  Ledger::Entry stored;
  /// A meta tensor like `data`.
  at::Tensor layout;
  std::unique_ptr<Allocation> allocation;
  /// In flight to or from `allocation`. Declared after it, so that it ends first.
  std::unique_ptr<Copy> copy;
  bool arriving = false;
  /// The work of computing one of its bytes again; unset if that cannot be done.
  std::optional<double> work_per_byte;
  /// Its key in the order of eviction.
  std::pair<double, int64_t> rank;
};
using PagePtr = std::shared_ptr<Page>;

/// Decides which pages are in memory. With a tier, the least recently used go there. Without one,
/// pages that can be computed again are dropped, by GreedyDual: the old and the cheap first.
///
/// It owns no page, so one may be destroyed on any thread. Everything else needs a Session.
class PageCache {
 public:
  explicit PageCache(std::shared_ptr<Tier> tier) : tier_(std::move(tier)) {}

  bool has_tier() const { return tier_ != nullptr; }
  /// Once `bytes` are in the tier, pages go to `next`; or, if that is null, are refused. What owns
  /// the tier must own `next`.
  void limit_tier(int64_t bytes, Tier* next) {
    tier_limit_ = bytes;
    next_tier_ = next;
  }

  /// Gives `page` new contents: a dense tensor that nothing else will write.
  void put(const PagePtr& page, at::Tensor data);
  /// The contents of a page that is not missing. It stays in memory while they are held.
  at::Tensor get(const PagePtr& page);
  /// Marks a page as about to be used. Gives the bytes that `start_reading` would allocate for it.
  int64_t expect(const PagePtr& page);
  void start_reading(const PagePtr& page);

  /// Pages that are used from now on are spared by `write_ahead` and `evict_unused`.
  void begin_tile() { tile_begun_ = uses_; }
  /// Frees `bytes` if it can, and gives how many it did free.
  int64_t evict(int64_t bytes) { return evict(bytes, INT64_MAX); }
  int64_t evict_unused(int64_t bytes) { return evict(bytes, tile_begun_); }
  /// Starts the writes that would let `bytes` be freed later without a wait.
  void write_ahead(int64_t bytes);

  /// In memory, and of those the bytes that could be freed. Thread-safe.
  int64_t bytes() const { return account_->held().total(); }
  int64_t evictable_bytes() const { return account_->held()[Kind::kActivations]; }
  /// What all pages would take, had they stayed in memory; and the most that they would have.
  int64_t stored_bytes() const { return stored_->held().total(); }
  int64_t peak_stored_bytes() const { return stored_->peak(); }

 private:
  bool can_evict(const Page& page) const { return tier_ || page.work_per_byte; }
  void count(Page& page);
  void touch(const PagePtr& page);
  void start_writing(Page& page);
  int64_t evict(int64_t bytes, int64_t used_before);

  std::shared_ptr<Tier> tier_;
  int64_t tier_limit_ = INT64_MAX;
  Tier* next_tier_ = nullptr;
  std::shared_ptr<Ledger> in_tier_ = std::make_shared<Ledger>();
  std::shared_ptr<Ledger> account_ = std::make_shared<Ledger>();
  std::shared_ptr<Ledger> stored_ = std::make_shared<Ledger>();
  /// The evictable pages that are in memory, and some that have been destroyed.
  std::map<std::pair<double, int64_t>, std::weak_ptr<Page>> queue_;
  size_t next_sweep_ = 0;
  /// The priority of the page that was dropped last.
  double age_ = 0;
  int64_t uses_ = 0;
  int64_t tile_begun_ = 0;
};

}  // namespace aliquot::tiles
