#include "solver/fetch_order.h"

#include <utility>

namespace aliquot {

// Two uses make the key, since a tied weight has a different successor in each of its places.
uint64_t FetchOrder::link(Use before, Use last) {
  return uint64_t{static_cast<uint32_t>(before)} << 32 | static_cast<uint32_t>(last);
}

void FetchOrder::record(Use use) {
  successors_[link(before_, last_)] = use;
  before_ = std::exchange(last_, use);
}

/// `unit`, then the units that are expected next, as far as the budget goes.
std::vector<int> FetchOrder::upcoming(int unit) const {
  constexpr int kLongestLookahead = 64;
  std::vector<int> wanted{unit};
  int64_t bytes = layout_.units()[unit].bytes();
  Use before = before_;
  Use last = last_;
  for (int i = 0; i < kLongestLookahead; ++i) {
    const auto next = successors_.find(link(before, last));
    if (next == successors_.end() || next->second < 0) break;
    before = std::exchange(last, next->second);
    const int expected = layout_.parameters()[last / 2].unit;
    if (std::ranges::count(wanted, expected) > 0 ||
        layout_.units()[expected].bytes() > most_prefetched_)
      continue;
    // Small units, such as a norm's, take too little time to hide the next one's all-gather. So the
    // first unit after those is worth its memory, however large; predictions allow two of a size.
    const bool needed = bytes - layout_.units()[unit].bytes() < layout_.unit_bytes() / 2;
    bytes += layout_.units()[expected].bytes();
    if (bytes > budget_ && !needed) break;
    wanted.push_back(expected);
  }
  return wanted;
}

void FetchOrder::evict_for(const std::vector<int>& wanted) {
  int64_t missing = 0;
  for (const int unit : wanted)
    missing += units_.contains(unit) ? 0 : layout_.units()[unit].bytes();
  while (bytes_ + missing > budget_) {
    int oldest = -1;
    for (const auto& [unit, kept] : units_) {
      if (kept.users > 0 || std::ranges::count(wanted, unit) > 0) continue;
      if (oldest < 0 || kept.last_used < units_.at(oldest).last_used) oldest = unit;
    }
    if (oldest < 0) return;
    evict(oldest);
  }
}

void FetchOrder::evict(int unit) {
  evict_(unit);
  units_.erase(unit);
  bytes_ -= layout_.units()[unit].bytes();
}

void FetchOrder::approach(int parameter, bool backward) {
  const int needed = layout_.parameters()[parameter].unit;
  const Use use = 2 * parameter + (backward ? 1 : 0);
  if (use == last_ && units_.contains(needed)) return;
  if (use != last_) record(use);
  const std::vector<int> wanted = upcoming(needed);
  evict_for(wanted);
  for (const int unit : wanted) {
    if (units_.contains(unit)) continue;
    start_(unit);
    units_[unit].last_used = clock_;
    bytes_ += layout_.units()[unit].bytes();
    peak_bytes_ = std::max(peak_bytes_, bytes_);
  }
}

void FetchOrder::acquire(int parameter) {
  Kept& kept = units_.at(layout_.parameters()[parameter].unit);
  kept = {kept.users + 1, ++clock_};
}

void FetchOrder::release(int parameter) {
  --units_.at(layout_.parameters()[parameter].unit).users;
}

void FetchOrder::clear() {
  if (last_ >= 0) record(-1);
  before_ = -1;
  for (auto unit = units_.begin(); unit != units_.end();) {
    const auto& [index, kept] = *unit++;
    if (kept.users == 0) evict(index);
  }
}

}  // namespace aliquot
