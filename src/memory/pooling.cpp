#include "memory/pooling.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

#include "memory/arena.h"
#include "memory/resident.h"

namespace aliquot {
namespace {

constexpr size_t kSmallestPooled = 32 * kKiB;
/// Several models may take their steps in turn.
constexpr int kIdleSteps = 8;

std::atomic<int> poolings = 0;
std::atomic<int> pauses = 0;

/// As much as the machine has, unless addresses are rationed.
int64_t pool_capacity() {
  rlimit limit{};
  const bool rationed = ::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
  return rationed ? 0 : ::sysconf(_SC_PHYS_PAGES) * page_bytes();
}

class PoolAllocator final : public c10::Allocator {
 public:
  static PoolAllocator& get() {
    static PoolAllocator* const kAllocator = [] {
      auto* allocator = new PoolAllocator();
      // A DataLoader's workers would keep a copy of every page that the next pass rewrites.
      ::pthread_atfork(
          [] {
            get().mutex_.lock();
            get().arena_.age(0);
          },
          [] { get().mutex_.unlock(); },
          [] {
            ++pauses;
            get().mutex_.unlock();
          });
      c10::SetCPUAllocator(allocator);
      return installed = allocator;
    }();
    return *kAllocator;
  }

  static void age(int rounds) {
    if (installed == nullptr) return;
    const std::lock_guard lock(get().mutex_);
    get().arena_.age(rounds);
  }

  c10::DataPtr allocate(size_t size) override {
    if (size < kSmallestPooled || poolings == 0 || pauses > 0) return before_->allocate(size);
    std::unique_lock lock(mutex_);
    void* data = arena_.take(static_cast<int64_t>(size));
    lock.unlock();
    if (data == nullptr) return before_->allocate(size);
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, data, &free, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  static void free(void* data) {
    PoolAllocator& self = get();
    if (!self.arena_.owns(data)) return self.before_->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    const std::lock_guard lock(self.mutex_);
    self.arena_.give_back(data);
    if (poolings == 0) self.arena_.age(0);
  }

  static inline std::atomic<PoolAllocator*> installed = nullptr;
  c10::Allocator* before_ = c10::GetCPUAllocator();
  std::mutex mutex_;
  Arena arena_{pool_capacity()};
};

}  // namespace

Pooling::Pooling() {
  install();
  ++poolings;
}

Pooling::~Pooling() {
  if (--poolings == 0) trim();
}

void Pooling::end_step() {
  PoolAllocator::age(kIdleSteps);
}

void Pooling::trim() {
  PoolAllocator::age(0);
}

void Pooling::install() {
  PoolAllocator::get();
}

Unpooled::Unpooled() {
  ++pauses;
}

Unpooled::~Unpooled() {
  --pauses;
}

}  // namespace aliquot
