#include "tiles/page_cache.h"

#include <ATen/ops/empty_strided.h>

#include "base/error.h"
#include "dispatch/out_of_memory.h"
#include "internals/storage.h"

namespace aliquot::tiles {
namespace {

int64_t bytes_in(const Page& page) {
  return static_cast<int64_t>(page.layout.nbytes());
}

/// Waits for the page's copy. If that has failed, the page stays where it was intact.
void finish_copy(Page& page) {
  const std::unique_ptr<Copy> copy = std::move(page.copy);
  const bool arriving = std::exchange(page.arriving, false);
  try {
    if (copy) copy->wait();
  } catch (...) {
    if (arriving) page.data = at::Tensor();
    if (!arriving) page.allocation = nullptr;
    throw;
  }
}

}  // namespace

void PageCache::count(Page& page) {
  page.entry = nullptr;
  page.entry =
      account_->record(can_evict(page) ? Kind::kActivations : Kind::kBuffers, bytes_in(page));
}

void PageCache::touch(const PagePtr& page) {
  queue_.erase(page->rank);
  page->rank = {tier_ ? 0 : age_ + page->work_per_byte.value_or(0), ++uses_};
  if (can_evict(*page)) queue_.emplace(page->rank, page);
  if (queue_.size() < next_sweep_) return;
  std::erase_if(queue_, [](const auto& entry) { return entry.second.expired(); });
  next_sweep_ = 2 * queue_.size() + 1024;
}

void PageCache::put(const PagePtr& page, at::Tensor data) {
  finish_copy(*page);
  page->allocation = nullptr;
  page->layout = meta_like(data);
  page->data = std::move(data);
  if (!page->stored) page->stored = stored_->record(Kind::kActivations, bytes_in(*page));
  count(*page);
  touch(page);
}

int64_t PageCache::expect(const PagePtr& page) {
  if (page->data.defined()) touch(page);
  return page->data.defined() || page->is_missing() ? 0 : bytes_in(*page);
}

void PageCache::start_reading(const PagePtr& page) {
  const at::Tensor& layout = page->layout;
  at::Tensor data = at::empty_strided(layout.sizes(), layout.strides(), layout.options());
  page->copy = page->allocation->read(0, flat_view(data, 0, data.numel()));
  page->arriving = true;
  page->data = std::move(data);
  count(*page);
  touch(page);
}

at::Tensor PageCache::get(const PagePtr& page) {
  page->data.defined() ? touch(page) : start_reading(page);
  if (page->arriving) finish_copy(*page);
  return page->data;
}

void PageCache::start_writing(Page& page) {
  if (page.allocation) return;
  page.in_tier = nullptr;
  const bool is_full = in_tier_->held().total() + bytes_in(page) > tier_limit_;
  if (is_full && next_tier_ == nullptr) {
    ++out_of_memory_count;
    fail("this batch does not fit: its tiles fill the ", format_bytes(tier_limit_),
         " that the host has free for this rank. Give offload_dir=, so that the rest can wait on a "
         "disk");
  }
  if (!is_full) page.in_tier = in_tier_->record(Kind::kActivations, bytes_in(page));
  std::unique_ptr<Allocation> allocation =
      (is_full ? next_tier_ : tier_.get())->reserve(Kind::kActivations, bytes_in(page));
  page.copy = allocation->write(0, flat_view(page.data, 0, page.data.numel()));
  page.allocation = std::move(allocation);
}

void PageCache::write_ahead(int64_t bytes) {
  for (auto at = queue_.begin(); tier_ && bytes > 0 && at != queue_.end(); ++at) {
    if (at->first.second > tile_begun_) return;
    const PagePtr page = at->second.lock();
    if (!page) continue;
    start_writing(*page);
    bytes -= bytes_in(*page);
  }
}

int64_t PageCache::evict(int64_t bytes, int64_t used_before) {
  write_ahead(bytes);
  int64_t freed = 0;
  for (auto at = queue_.begin(); freed < bytes && at != queue_.end();) {
    const PagePtr page = at->second.lock();
    if (page && page->data.defined()) {
      if (tier_ && at->first.second > used_before) break;
      finish_copy(*page);
      if (page->data.use_count() > 1 || page->data.storage().use_count() > 1) {
        ++at;
        continue;
      }
      if (tier_) start_writing(*page);
      finish_copy(*page);
      page->data = at::Tensor();
      page->entry = nullptr;
      age_ = at->first.first;
      freed += bytes_in(*page);
    }
    at = queue_.erase(at);
  }
  return freed;
}

}  // namespace aliquot::tiles
