// Counts, and on a CPU bounds, the memory of the tensors that a pass makes.
// While any CPU Meter lives, the CPU allocator is in its metering mode (see metered_pages.h).
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>

namespace aliquot {

struct PageCount;

/// One count of tensors' bytes on a device. Thread-safe.
class Meter {
 public:
  explicit Meter(c10::Device device);
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  /// Until `stop`, or another Meter's `start`, counts the tensors that are made on this thread, on
  /// its intra-op threads, and under an `Enforced` ceiling. So a data loader's are left out.
  /// On an accelerator it counts all.
  void start();
  void stop();

  int64_t live() const;
  /// On an accelerator, a bound that is exact if the process's own peak has risen or nothing was
  /// freed meanwhile. The allocator's peak is the user's, and is never reset.
  int64_t peak() const;
  /// Gives the peak, and begins a new one.
  int64_t take_peak();

  /// For a Ceiling.
  const std::shared_ptr<PageCount>& count() const { return count_; }
  /// What `live` would count for a tensor of `bytes`.
  int64_t counted_size(int64_t bytes) const;

  /// Where it is enforced, a CPU tensor that would take the count over `limit` first
  /// calls `relieve` with the excess, and then `refuse` with what is left of it, which may throw.
  struct Ceiling {
    int64_t limit = INT64_MAX;
    std::function<void(int64_t)> relieve = {};
    std::function<void(int64_t)> refuse = {};
    /// Counts such tensors if no Meter is started. May be null.
    std::shared_ptr<PageCount> count = nullptr;
  };
  /// Puts this thread's allocations under a ceiling while it lives.
  class Enforced {
   public:
    /// Null is no ceiling.
    explicit Enforced(const Ceiling* ceiling);
    Enforced(const Enforced&) = delete;
    Enforced& operator=(const Enforced&) = delete;
    ~Enforced();

   private:
    const Ceiling* outer_;
  };

  /// Bytes of the CPU tensors of threads that have had no part in any metered pass.
  static int64_t other_threads_bytes();
  /// Bytes that the process has on the device beside counted tensors, cached pages and
  /// `other_threads_bytes`.
  int64_t uncounted() const;
  /// While any Meter lives: the most that all tensors have taken since the last call, whoever
  /// counts them. On an accelerator it is what they take now.
  static int64_t take_overall_peak(c10::Device device);
  /// Bytes of the freed pages that are kept for the next tensors.
  static int64_t cached_bytes();
  /// Unmaps the cached pages, and forgets the peak that bounds that cache.
  static void release_cached_pages();

 private:
  c10::Device device_;
  std::shared_ptr<PageCount> count_;
  /// On an accelerator: the allocator's figures at `start`, and when the peak began.
  int64_t before_start_ = 0;
  int64_t current_then_ = 0;
  int64_t allocated_then_ = 0;
};

}  // namespace aliquot
