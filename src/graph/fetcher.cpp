#include "graph/fetcher.h"

#include "plan/memory.h"

namespace aliquot {
namespace {

constexpr int kLongestLookahead = 64;

bool contains(const std::vector<int>& units, int unit) {
  return std::find(units.begin(), units.end(), unit) != units.end();
}

}  // namespace

Fetcher::Fetcher(Shards& shards)
    : shards_(shards),
      layout_(shards.layout()),
      budget_(shards.store().policy().served ? INT64_MAX : gather_budget(layout_)),
      block_bytes_(gather_block_bytes(layout_)),
      pool_(shards.store().ledger(), shards.store().device()) {}

// Two uses make the key, since a tied weight has a different successor in each of its places.
uint64_t Fetcher::link(Use before, Use last) {
  return uint64_t{static_cast<uint32_t>(before)} << 32 | static_cast<uint32_t>(last);
}

void Fetcher::record(Use use) {
  successors_[link(before_, last_)] = use;
  before_ = std::exchange(last_, use);
}

/// `unit`, then the units that are expected next, as far as the budget goes.
std::vector<int> Fetcher::upcoming(int unit) const {
  std::vector<int> wanted{unit};
  int64_t bytes = layout_.units()[unit].bytes();
  Use before = before_;
  Use last = last_;
  for (int i = 0; i < kLongestLookahead; ++i) {
    const auto next = successors_.find(link(before, last));
    if (next == successors_.end() || next->second < 0) break;
    before = std::exchange(last, next->second);
    const int expected = layout_.parameters()[last / 2].unit;
    if (contains(wanted, expected)) continue;
    bytes += layout_.units()[expected].bytes();
    // One unit ahead is worth its memory whatever its size, unless this one is over the budget too.
    const bool first = wanted.size() == 1 && std::min(layout_.units()[expected].bytes(),
                                                      layout_.units()[unit].bytes()) <= budget_;
    if (bytes > budget_ && !first) break;
    wanted.push_back(expected);
  }
  return wanted;
}

void Fetcher::make_room(const std::vector<int>& wanted) {
  int64_t missing = 0;
  for (const int unit : wanted)
    missing += units_.contains(unit) ? 0 : layout_.units()[unit].bytes();
  while (bytes_ + missing > budget_) {
    int oldest = -1;
    for (const auto& [unit, gathered] : units_) {
      if (gathered.users > 0 || contains(wanted, unit)) continue;
      if (oldest < 0 || gathered.last_used < units_.at(oldest).last_used) oldest = unit;
    }
    if (oldest < 0) return;
    evict(oldest);
  }
}

void Fetcher::start(int unit) {
  const c10::InferenceMode ordinary(false);
  const Layout::Unit& entry = layout_.units()[unit];
  Gathered gathered{pool_.take(keeps_all() ? entry.bytes() : block_bytes_[unit], keeps_all())};
  gathered.values =
      gathered.block->narrow(0, 0, entry.bytes()).view(shards_.store().type(Plane::kWeights, unit));
  const Range all{0, entry.size};
  if (shards_.store().is_whole(Plane::kWeights, unit)) {
    gathered.copy = shards_.store().start_copy(Plane::kWeights, unit, all, gathered.values);
  } else {
    gathered.ticket = shards_.start_fetch(unit, gathered.values);
  }
  gathered.last_used = clock_;
  units_.emplace(unit, std::move(gathered));
  bytes_ += entry.bytes();
  peak_bytes_ = std::max(peak_bytes_, bytes_);
}

// A read that is still on its way may be left to it: reads are served in the order they were asked
// for, so it is over before the block's next one begins. A copy from a tier waits when it is
// destroyed.
void Fetcher::evict(int unit) {
  units_.erase(unit);
  bytes_ -= layout_.units()[unit].bytes();
}

at::Tensor Fetcher::acquire(int parameter, bool backward) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  const Use use = 2 * parameter + (backward ? 1 : 0);
  if (use != last_ || !units_.contains(entry.unit)) {
    if (use != last_) record(use);
    const std::vector<int> wanted = upcoming(entry.unit);
    make_room(wanted);
    for (const int unit : wanted) {
      if (!units_.contains(unit)) start(unit);
    }
  }
  Gathered& gathered = units_.at(entry.unit);
  if (gathered.ticket) {
    const Stopwatch watch(shards_.times().gather);
    shards_.channel().wait(gathered.ticket,
                           concat("the other ranks' shards of '", entry.name, "'"));
    gathered.ticket = nullptr;
  }
  if (gathered.copy) {
    const Stopwatch watch(shards_.times().gather);
    gathered.copy->wait();
    gathered.copy = nullptr;
  }
  gathered.last_used = ++clock_;
  ++gathered.users;
  return part(gathered.values, entry.range);
}

void Fetcher::release(int parameter) {
  --units_.at(layout_.parameters()[parameter].unit).users;
}

void Fetcher::end_backward() {
  if (!keeps_all()) clear();
}

void Fetcher::clear() {
  if (last_ >= 0) record(-1);
  before_ = -1;
  for (auto unit = units_.begin(); unit != units_.end();) {
    const auto& [index, gathered] = *unit++;
    if (gathered.users == 0) evict(index);
  }
}

}  // namespace aliquot
