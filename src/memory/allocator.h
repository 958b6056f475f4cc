// Torch's CPU allocator, from the first Pooling or CPU Meter on. oneDNN takes its scratch space
// from it too. Other folders use it through pooling.h and meter.h.
//
//   a request of           while               comes from
//   kSmallestMetered up    a Meter lives       MeteredPages
//   kSmallestPooled up     a Pooling lives     the Arena, unless an Unpooled lives
//   anything else                              the allocator that torch had before
#pragma once

#include <c10/core/Allocator.h>
#include <sys/types.h>

#include <atomic>
#include <optional>

#include "base/process_wide.h"
#include "memory/arena.h"
#include "memory/meter.h"
#include "memory/metered_pages.h"

namespace aliquot {

/// `mutex` guards all that is not atomic. A small tensor touches none of it, coming or going.
class CpuAllocator final : public c10::Allocator, public ProcessState {
 public:
  static constexpr int64_t kSmallestMetered = 16 * kKiB;
  static constexpr int64_t kSmallestPooled = 32 * kKiB;

  /// The limit on this thread's allocations, which also makes them count. May be null.
  static inline thread_local const Meter::Ceiling* ceiling = nullptr;
  /// The id of the thread whose passes this one allocates for: its own, or that of the thread whose
  /// intra-op thread it is. 0 for a thread with no part in any, such as a data loader's.
  static inline thread_local pid_t pass_thread = 0;

  /// Takes the place of torch's allocator, unless it has already. That is never undone, as its
  /// blocks may outlive any model.
  void install();
  /// Calls Arena::age, if there is an arena yet.
  void age_arena(int rounds);

  c10::DataPtr allocate(size_t size) override;
  c10::DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  /// How many Pooling, Unpooled and CPU Meter objects live.
  std::atomic<int> poolings = 0;
  std::atomic<int> pauses = 0;
  std::atomic<int> meters = 0;

  MeteredPages metered;
  /// The count of the Meter that is started, if any, and the thread that started it.
  std::shared_ptr<PageCount> counting;
  pid_t counted_thread = 0;

 private:
  static void free(void* data);
  void before_fork() override;
  void in_forked_child() override;
  void enforce_ceiling(int64_t bytes);
  void* take_metered(int64_t bytes);

  c10::Allocator* before_ = nullptr;
  std::optional<Arena> arena_;
};

}  // namespace aliquot
