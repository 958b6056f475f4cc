#include "memory/arena.h"

#include <sys/mman.h>

namespace aliquot {

Arena::Arena(int64_t capacity)
    : begin_(map_pages(round_up(capacity, kHugePage), MAP_NORESERVE)),
      capacity_(begin_ != nullptr ? round_up(capacity, kHugePage) : 0) {
  add_hole({0, capacity_});
}

void Arena::add_hole(Range hole) {
  if (hole.empty()) return;
  ends_.emplace(hole.begin, hole.end);
  by_size_.emplace(hole.size(), hole.begin);
}

void Arena::remove_hole(Range hole) {
  ends_.erase(hole.begin);
  by_size_.erase({hole.size(), hole.begin});
}

void* Arena::take(int64_t bytes) {
  constexpr int64_t kAlignment = 64;
  if (bytes < 1 || bytes > capacity_) return nullptr;
  bytes = round_up(bytes, kAlignment);
  const auto tightest = by_size_.lower_bound({bytes, 0});
  if (tightest == by_size_.end()) return nullptr;
  const Range hole{tightest->second, tightest->second + tightest->first};
  remove_hole(hole);
  add_hole({hole.begin + bytes, hole.end});
  taken_.emplace(hole.begin, bytes);
  return begin_ + hole.begin;
}

void Arena::give_back(void* data) {
  const auto block = taken_.extract(static_cast<std::byte*>(data) - begin_);
  Range hole{block.key(), block.key() + block.mapped()};
  const int64_t pages = round_up(hole.end, kHugePage) / kHugePage;
  freed_in_.resize(std::max<size_t>(freed_in_.size(), pages));
  std::fill(freed_in_.begin() + hole.begin / kHugePage, freed_in_.begin() + pages, round_);

  if (const auto after = ends_.find(hole.end); after != ends_.end()) {
    hole.end = after->second;
    remove_hole({after->first, after->second});
  }
  if (auto before = ends_.lower_bound(hole.begin);
      before != ends_.begin() && (--before)->second == hole.begin) {
    hole.begin = before->first;
    remove_hole({before->first, before->second});
  }
  add_hole(hole);
}

void Arena::age(int rounds) {
  for (const auto& [begin, end] : ends_) {
    const int64_t last = std::min(end / kHugePage, std::ssize(freed_in_));
    for (int64_t page = round_up(begin, kHugePage) / kHugePage; page < last; ++page) {
      if (freed_in_[page] == 0 || round_ - freed_in_[page] < rounds) continue;
      ::madvise(begin_ + page * kHugePage, kHugePage, MADV_DONTNEED);
      freed_in_[page] = 0;
    }
  }
  ++round_;
}

}  // namespace aliquot
