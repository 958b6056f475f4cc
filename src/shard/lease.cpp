#include "shard/lease.h"

#include <deque>
#include <exception>

namespace aliquot {

// Only a device that has failed throws here, and going on would lose the write without a word.
Lease::Staged::~Staged() {  // NOLINT(bugprone-exception-escape)
  if (!tensor.defined()) return;
  fetch = nullptr;
  const bool written = home && used_at == std::uncaught_exceptions();
  staging->give_back(std::move(block), written ? home->write(offset, tensor) : nullptr);
}

Values Lease::values() {
  for (Staged& copy : copies_) {
    if (const auto fetch = std::move(copy.fetch)) fetch->wait();
  }
  for (Staged& copy : copies_) copy.used_at = std::uncaught_exceptions();
  return values_;
}

int64_t Lease::staged_bytes() const {
  int64_t bytes = 0;
  for (const Staged& copy : copies_)
    bytes += std::max(copy.block.place.size(), copy.block.bytes.numel());
  return bytes;
}

void stream_leases(size_t count, int64_t ahead,
                   const std::function<void(size_t item, Leases& into)>& start,
                   const std::function<void(size_t first, std::span<Leases>)>& use) {
  struct Run {
    std::vector<Leases> items;
    int64_t bytes = 0;
  };
  std::deque<Run> runs;
  int64_t staged = 0;
  for (size_t started = 0, used = 0; used < count; runs.pop_front()) {
    for (; started < count && staged < ahead; ++started) {
      // Small items go together, so that there is work for several threads.
      if (runs.empty() || runs.back().bytes >= ahead / 8) runs.emplace_back();
      start(started, runs.back().items.emplace_back());
      for (const Lease& lease : runs.back().items.back()) {
        runs.back().bytes += lease.staged_bytes();
        staged += lease.staged_bytes();
      }
    }
    use(used, runs.front().items);
    used += runs.front().items.size();
    staged -= runs.front().bytes;
  }
}

}  // namespace aliquot
