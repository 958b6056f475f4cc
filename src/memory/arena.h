#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "memory/mapping.h"

namespace aliquot {

/// One run of huge pages, handed out best-fit in blocks of any size. Freed blocks coalesce and keep
/// their pages, so a pass that is like the last one causes no page fault. Not thread-safe.
class Arena {
 public:
  /// Reserves addresses, and no memory. If the kernel refuses them, every `take` gives null.
  explicit Arena(int64_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { unmap_pages(begin_, capacity_); }

  /// Aligned to a cache line. Null if no hole is large enough.
  void* take(int64_t bytes);
  bool owns(const void* data) const { return data >= begin_ && data < begin_ + capacity_; }
  void give_back(void* data);

  /// Ends a round, and hands back the free pages that no block has used in the last `rounds`.
  void age(int rounds);

 private:
  void add_hole(Range hole);
  void remove_hole(Range hole);

  std::byte* begin_;
  int64_t capacity_;
  /// Where each hole ends, by where it begins.
  std::map<int64_t, int64_t> ends_;
  /// Each hole's size, and where it begins.
  std::set<std::pair<int64_t, int64_t>> by_size_;
  std::unordered_map<int64_t, int64_t> taken_;
  /// By page: the last round in which a block left it, or 0 if it has been handed back since.
  std::vector<int64_t> freed_in_;
  int64_t round_ = 1;
};

}  // namespace aliquot
