#pragma once

#include <map>
#include <optional>

#include "base/sizes.h"

namespace aliquot {

/// A set of offsets, kept as ranges that do not touch.
class Extents {
 public:
  void add(Range range) {
    if (range.empty()) return;
    for (auto each = ranges_.lower_bound(range.begin);
         each != ranges_.end() && each->second <= range.end; each = ranges_.erase(each)) {
      range = {std::min(range.begin, each->second), std::max(range.end, each->first)};
    }
    ranges_[range.end] = range.begin;
  }

  void remove(Range range) {
    if (range.empty()) return;
    for (auto each = ranges_.upper_bound(range.begin);
         each != ranges_.end() && each->second < range.end;) {
      const auto [end, begin] = *each;
      each = ranges_.erase(each);
      if (begin < range.begin) ranges_[range.begin] = begin;
      if (end > range.end) ranges_[end] = range.end;
    }
  }

  /// Removes and gives the lowest `size` consecutive offsets, if there are any.
  std::optional<Range> take(int64_t size) {
    for (const auto& [end, begin] : ranges_) {
      if (end - begin < size) continue;
      const Range taken{begin, begin + size};
      remove(taken);
      return taken;
    }
    return std::nullopt;
  }

  bool touches(Range range) const {
    const auto first = ranges_.upper_bound(range.begin);
    return !range.empty() && first != ranges_.end() && first->second < range.end;
  }

  /// The parts of `range` that are not in the set.
  std::vector<Range> gaps(Range range) const {
    std::vector<Range> found;
    for (auto each = ranges_.upper_bound(range.begin);
         each != ranges_.end() && each->second < range.end; ++each) {
      if (each->second > range.begin) found.push_back({range.begin, each->second});
      range.begin = each->first;
    }
    if (!range.empty()) found.push_back(range);
    return found;
  }

  /// The length of the range that ends at `end`, or 0 if none does.
  int64_t run_before(int64_t end) const {
    const auto found = ranges_.find(end);
    return found == ranges_.end() ? 0 : end - found->second;
  }

 private:
  /// Where each range begins, by where it ends.
  std::map<int64_t, int64_t> ranges_;
};

}  // namespace aliquot
