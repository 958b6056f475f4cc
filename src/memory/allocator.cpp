#include "memory/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <sys/resource.h>
#include <unistd.h>

#include "memory/pooling.h"

namespace aliquot {
namespace {

/// As much as the machine has, unless addresses are rationed.
int64_t arena_capacity() {
  rlimit limit{};
  const bool rationed = ::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
  return rationed ? 0 : ::sysconf(_SC_PHYS_PAGES) * ::getpagesize();
}

}  // namespace

void CpuAllocator::install() {
  const std::lock_guard lock(mutex);
  if (arena_) return;
  arena_.emplace(arena_capacity());
  before_ = c10::GetCPUAllocator();
  c10::SetCPUAllocator(this);
}

void CpuAllocator::age_arena(int rounds) {
  const std::lock_guard lock(mutex);
  if (arena_) arena_->age(rounds);
}

c10::DataPtr CpuAllocator::allocate(size_t size) {
  const auto bytes = static_cast<int64_t>(size);
  if (bytes < kSmallestMetered) return before_->allocate(size);
  void* data = meters > 0 ? take_metered(round_up(bytes, ::getpagesize())) : nullptr;
  if (data == nullptr && bytes >= kSmallestPooled && poolings > 0 && pauses == 0) {
    const std::lock_guard lock(mutex);
    data = arena_->take(bytes);
  }
  if (data == nullptr) return before_->allocate(size);
  c10::profiledCPUMemoryReporter().New(data, size);
  return {data, data, &free, c10::kCPU};
}

void CpuAllocator::enforce_ceiling(int64_t bytes) {
  const Meter::Ceiling& enforced = *ceiling;
  const auto excess = [&] {
    const std::lock_guard lock(mutex);
    const std::shared_ptr<PageCount>& count = counting ? counting : enforced.count;
    return (count ? count->live : 0) + bytes - enforced.limit;
  };
  const int64_t over = excess();
  if (over <= 0) return;
  const Meter::Enforced none(nullptr);  // The callbacks may allocate.
  enforced.relieve(over);
  if (const int64_t left = excess(); left > 0) enforced.refuse(left);
}

void* CpuAllocator::take_metered(int64_t bytes) {
  const bool bounded = ceiling != nullptr;
  if (bounded) enforce_ceiling(bytes);
  const std::lock_guard lock(mutex);
  if (!bounded && pass_thread == 0) return metered.take_for_other_thread(bytes);
  if (bounded && !counting) return metered.take(bytes, ceiling->count);
  return metered.take(bytes, bounded || pass_thread == counted_thread ? counting : nullptr);
}

// Torch's raw interface also frees here what `before_` allocated.
void CpuAllocator::free(void* data) {
  auto& self = process_wide<CpuAllocator>();
  std::unique_lock lock(self.mutex);
  const bool pooled = self.arena_->owns(data);
  if (!pooled && !self.metered.owns(data)) {
    lock.unlock();
    return self.before_->raw_deallocate(data);
  }
  c10::profiledCPUMemoryReporter().Delete(data);
  if (!pooled) return self.metered.give_back(data, /*may_cache=*/self.meters > 0);
  self.arena_->give_back(data);
  if (self.poolings == 0) self.arena_->age(0);
}

// A DataLoader's workers would keep a copy of every free page that the next pass rewrites.
void CpuAllocator::before_fork() {
  if (arena_) arena_->age(0);
}

void CpuAllocator::in_forked_child() {
  if (!arena_) return;
  ++pauses;
  meters = 0;
}

Pooling::Pooling() {
  process_wide<CpuAllocator>().install();
  ++process_wide<CpuAllocator>().poolings;
}

Pooling::~Pooling() {
  if (--process_wide<CpuAllocator>().poolings == 0) trim();
}

void Pooling::end_step() {
  constexpr int kIdleSteps = 8;  // Several models may take their steps in turn.
  process_wide<CpuAllocator>().age_arena(kIdleSteps);
}

void Pooling::trim() {
  process_wide<CpuAllocator>().age_arena(0);
}

Unpooled::Unpooled() {
  ++process_wide<CpuAllocator>().pauses;
}

Unpooled::~Unpooled() {
  --process_wide<CpuAllocator>().pauses;
}

}  // namespace aliquot
