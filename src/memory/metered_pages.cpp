#include "memory/metered_pages.h"

#include <algorithm>

#include "memory/mapping.h"

namespace aliquot {

namespace {

/// So that the program's small operators between passes cause no page faults either.
constexpr int64_t kCachedBeyondPeak = kMiB;

}  // namespace

int64_t MeteredPages::overshoot(int64_t coming) const {
  return cached_bytes_ + coming - kCachedBeyondPeak +
         std::max(charged_.live - charged_.peak, all_.live - all_.peak);
}

void MeteredPages::cache(std::byte* data, int64_t bytes) {
  if (const auto after = cache_.find(data + bytes); after != cache_.end()) {
    bytes += after->second;
    uncache(after->first);
  }
  if (auto before = cache_.lower_bound(data);
      before != cache_.begin() && (--before)->first + before->second == data) {
    data = before->first;
    bytes += before->second;
    uncache(data);
  }
  cache_.emplace(data, bytes);
  by_size_.emplace(bytes, data);
  cached_bytes_ += bytes;
}

void MeteredPages::uncache(std::byte* data) {
  const int64_t bytes = cache_.extract(data).mapped();
  by_size_.erase({bytes, data});
  cached_bytes_ -= bytes;
}

// The smallest runs go first, as they are the least likely to serve a request.
void MeteredPages::evict(int64_t coming) {
  while (!cache_.empty() && overshoot(coming) > 0) {
    const auto [bytes, data] = *by_size_.begin();
    const int64_t kept = std::max<int64_t>(0, bytes - round_up(overshoot(coming), kHugePage));
    uncache(data);
    unmap_pages(data + kept, bytes - kept);
    if (kept > 0) cache(data, kept);
  }
}

std::byte* MeteredPages::pages_for(int64_t bytes) {
  const auto tightest = by_size_.lower_bound({bytes, nullptr});
  if (tightest == by_size_.end()) {
    evict(bytes);
    return map_pages(bytes);
  }
  const auto [size, data] = *tightest;
  uncache(data);
  if (size > bytes) cache(data + bytes, size - bytes);
  return data;
}

void* MeteredPages::take(int64_t bytes, std::shared_ptr<PageCount> count) {
  void* data = pages_for(bytes);
  if (data == nullptr) return nullptr;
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
  void* data = bytes < kCachedBeyondPeak ? pages_for(bytes) : map_pages(bytes);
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
  if (!may_cache || overshoot(bytes) > 0) return unmap_pages(data, bytes);
  cache(static_cast<std::byte*>(data), bytes);
}

void MeteredPages::release_cache() {
  charged_.peak = charged_.live;
  all_.peak = all_.live;
  evict(kCachedBeyondPeak);
}

}  // namespace aliquot
