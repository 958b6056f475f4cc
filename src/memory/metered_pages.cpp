#include "memory/metered_pages.h"

#include <algorithm>

#include "memory/mapping.h"

namespace aliquot {

int64_t MeteredPages::overshoot(int64_t coming) const {
  return cached_bytes_ + coming + std::max(charged_.live - charged_.peak, all_.live - all_.peak);
}

void MeteredPages::evict(int64_t coming) {
  while (!cache_.empty() && overshoot(coming) > 0) {
    auto block = cache_.lower_bound(overshoot(coming));
    if (block == cache_.end()) --block;
    unmap_pages(block->second, block->first);
    cached_bytes_ -= block->first;
    cache_.erase(block);
  }
}

void* MeteredPages::take(int64_t bytes, std::shared_ptr<PageCount> count) {
  void* data = nullptr;
  if (const auto found = cache_.find(bytes); found != cache_.end()) {
    data = cache_.extract(found).mapped();
    cached_bytes_ -= bytes;
  } else {
    evict(bytes);
    data = map_pages(bytes);
    if (data == nullptr) return nullptr;
  }
  recent_peak_ = std::max(recent_peak_, all_.live += bytes);
  if (count) {
    all_.peak = std::max(all_.peak, all_.live);
    count->peak = std::max(count->peak, count->live += bytes);
    charged_.peak = std::max(charged_.peak, charged_.live += bytes);
  }
  blocks_.emplace(data, Block{bytes, std::move(count)});
  return data;
}

void* MeteredPages::take_for_other_thread(int64_t bytes) {
  void* data = map_pages(bytes);
  if (data == nullptr) return nullptr;
  blocks_.emplace(data, Block{bytes, nullptr, true});
  other_threads_bytes_ += bytes;
  return data;
}

void MeteredPages::give_back(void* data, bool may_cache) {
  const auto [bytes, count, of_other_thread] = std::move(blocks_.extract(data).mapped());
  (of_other_thread ? other_threads_bytes_ : all_.live) -= bytes;
  if (count) {
    count->live -= bytes;
    charged_.live -= bytes;
  }
  if (!may_cache || of_other_thread || overshoot(bytes) > 0) return unmap_pages(data, bytes);
  cache_.emplace(bytes, data);
  cached_bytes_ += bytes;
}

void MeteredPages::release_cache() {
  charged_.peak = charged_.live;
  all_.peak = all_.live;
  evict(0);
}

}  // namespace aliquot
