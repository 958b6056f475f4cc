#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "base/layout.h"

namespace aliquot {

/// Decides which units of weights are all-gathered and kept. It learns which parameter follows
/// which, and prefetches along that chain. A wrong guess costs traffic and never a result.
class FetchOrder {
 public:
  using Move = std::function<void(int unit)>;

  /// It keeps `budget` bytes beside the units in use. `layout` must outlive it.
  FetchOrder(const Layout& layout, int64_t budget, Move start, Move evict)
      : layout_(layout), budget_(budget), start_(std::move(start)), evict_(std::move(evict)) {}

  /// Starts the parameter's unit unless that is there, and those that are expected next.
  void approach(int parameter, bool backward);
  /// After `approach`: keeps the parameter's unit until the matching `release`.
  void acquire(int parameter);
  void release(int parameter);
  /// Evicts every unit that is not in use, and takes the next use for the first of a pass.
  void clear();

  /// Larger units are gathered only when they are asked for.
  void prefetch_up_to(int64_t bytes) { most_prefetched_ = bytes; }

  bool keeps_all() const { return budget_ == INT64_MAX; }
  int64_t bytes() const { return bytes_; }
  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Kept {
    int users = 0;
    int64_t last_used = 0;
  };
  /// A parameter, and whether it was in backward. -1 stands for the start and the end.
  using Use = int32_t;

  static uint64_t link(Use before, Use last);
  void record(Use use);
  std::vector<int> upcoming(int unit) const;
  void evict_for(const std::vector<int>& wanted);
  void evict(int unit);

  const Layout& layout_;
  const int64_t budget_;
  Move start_;
  Move evict_;
  std::map<int, Kept> units_;
  int64_t bytes_ = 0;
  int64_t peak_bytes_ = 0;
  int64_t clock_ = 0;
  int64_t most_prefetched_ = INT64_MAX;

  std::unordered_map<uint64_t, Use> successors_;
  Use before_ = -1;
  Use last_ = -1;
};

}  // namespace aliquot
