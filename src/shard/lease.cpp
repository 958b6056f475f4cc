#include "shard/lease.h"

#include <deque>

namespace aliquot {

void Lease::swap(Lease& other) noexcept {
  std::swap(parts_, other.parts_);
  std::swap(used_at_, other.used_at_);
}

// Only a device that has failed throws here, and going on would lose the write without a word.
Lease::~Lease() {  // NOLINT(bugprone-exception-escape)
  for (Part& part : parts_) {
    if (part.staging == nullptr) continue;
    part.fetch = nullptr;
    const bool written = part.home && used_at_ == std::uncaught_exceptions();
    part.staging->give_back(std::move(part.block),
                            written ? part.home->write(part.offset, part.tensor) : nullptr);
  }
}

Values Lease::values() {
  for (Part& part : parts_) {
    if (part.fetch) part.fetch->wait();
    part.fetch = nullptr;
  }
  used_at_ = std::uncaught_exceptions();
  return {parts_[0].tensor, parts_[1].tensor};
}

int64_t Lease::staged_bytes() const {
  int64_t bytes = 0;
  for (const Part& part : parts_) {
    if (part.staging != nullptr)
      bytes += std::max(part.block.place.size(), part.block.bytes.numel());
  }
  return bytes;
}

void stream_leases(size_t count, int64_t ahead, const std::function<Leases(size_t)>& start,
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
      for (const Lease& lease : runs.back().items.emplace_back(start(started))) {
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
