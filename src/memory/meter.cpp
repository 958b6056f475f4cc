#include "memory/meter.h"

#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include "memory/allocator.h"
#include "memory/resident.h"

namespace aliquot {
namespace {

/// The CPU allocator, locked for as long as this lives.
struct LockedAllocator {
  CpuAllocator* operator->() const { return &allocator; }

  CpuAllocator& allocator = process_wide<CpuAllocator>();
  std::lock_guard<std::mutex> lock{allocator.mutex};
};

/// Each thread that runs operators has OpenMP threads of its own, which allocate for it.
void enlist_this_thread() {
  const pid_t thread = CpuAllocator::pass_thread = ::gettid();
  at::parallel_for(0, at::get_num_threads(), 1,
                   [=](int64_t, int64_t) { CpuAllocator::pass_thread = thread; });
}

c10::CachingAllocator::Stat allocated_on(c10::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0];
}

}  // namespace

Meter::Meter(c10::Device device) : device_(device), count_(std::make_shared<PageCount>()) {
  if (!device.is_cpu()) return;
  enlist_this_thread();
  auto& allocator = process_wide<CpuAllocator>();
  allocator.install();
  ++allocator.meters;
  allocator.age_arena(0);
}

Meter::~Meter() {
  if (!device_.is_cpu()) return;
  stop();
  if (--process_wide<CpuAllocator>().meters == 0) release_cached_pages();
}

void Meter::start() {
  if (!device_.is_cpu()) {
    before_start_ = allocated_on(device_).current;
    return;
  }
  enlist_this_thread();
  const LockedAllocator allocator;
  allocator->counting = count_;
  allocator->counted_thread = CpuAllocator::pass_thread;
}

void Meter::stop() {
  const LockedAllocator allocator;
  if (allocator->counting == count_) allocator->counting = nullptr;
}

int64_t Meter::live() const {
  if (!device_.is_cpu()) return allocated_on(device_).current - before_start_;
  const LockedAllocator allocator;
  return count_->live;
}

int64_t Meter::peak() const {
  if (!device_.is_cpu()) {
    const c10::CachingAllocator::Stat now = allocated_on(device_);
    return std::min(now.peak, current_then_ + now.allocated - allocated_then_) - before_start_;
  }
  const LockedAllocator allocator;
  return count_->peak;
}

int64_t Meter::take_peak() {
  if (!device_.is_cpu()) {
    const int64_t bytes = peak();
    const c10::CachingAllocator::Stat now = allocated_on(device_);
    current_then_ = now.current;
    allocated_then_ = now.allocated;
    return bytes;
  }
  const LockedAllocator allocator;
  return std::exchange(count_->peak, count_->live);
}

int64_t Meter::counted_size(int64_t bytes) const {
  if (!device_.is_cpu()) return bytes;
  return bytes < CpuAllocator::kSmallestMetered ? 0 : round_up(bytes, ::getpagesize());
}

int64_t Meter::uncounted() const {
  if (!device_.is_cpu()) return before_start_;
  const LockedAllocator allocator;
  return resident_bytes(device_) - count_->live - allocator->metered.cached_bytes() -
         allocator->metered.other_threads_bytes();
}

int64_t Meter::other_threads_bytes() {
  return LockedAllocator()->metered.other_threads_bytes();
}

int64_t Meter::take_overall_peak(c10::Device device) {
  if (!device.is_cpu()) return allocated_on(device).current;
  return LockedAllocator()->metered.take_recent_peak();
}

int64_t Meter::cached_bytes() {
  return LockedAllocator()->metered.cached_bytes();
}

void Meter::release_cached_pages() {
  LockedAllocator()->metered.release_cache();
}

Meter::Enforced::Enforced(const Ceiling* ceiling)
    : outer_(std::exchange(CpuAllocator::ceiling, ceiling)) {}

Meter::Enforced::~Enforced() {
  CpuAllocator::ceiling = outer_;
}

}  // namespace aliquot
