#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/sizes.h"

namespace aliquot {

inline constexpr int64_t kHugePage = 2 * kMiB;

/// One run of huge pages, handed out in blocks of any size. Freed blocks join, and keep their
/// pages, so a pass that is like the last one causes no page fault. Not thread-safe.
class Arena {
 public:
  /// Takes addresses alone. If the system refuses them, every `take` gives null.
  explicit Arena(int64_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Aligned to a cache line. Null if there is no room.
  void* take(int64_t bytes);
  /// Needs no lock.
  bool owns(const void* data) const { return data >= begin_ && data < begin_ + capacity_; }
  void give_back(void* data);

  /// Hands back the free pages that no block has used during the last `rounds` calls' time.
  void age(int rounds);

 private:
  void add_hole(Range hole);
  void remove_hole(Range hole);

  void* mapping_ = nullptr;
  std::byte* begin_ = nullptr;
  int64_t capacity_ = 0;
  /// The holes twice: where each ends, and their sizes with where they begin.
  std::map<int64_t, int64_t> ends_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  std::unordered_map<int64_t, int64_t> taken_;
  /// By page: the last round in which a block left it, or 0 if it has been handed back since.
  std::vector<int64_t> freed_in_;
  int64_t round_ = 1;
};

}  // namespace aliquot
