// Bytes on the host that an accelerator can copy while the CPU goes on. Torch's allocator rounds
// each block up to a power of two and never gives one back, so the engine pins pages of its own.
#pragma once

#include <map>

#include "base/extents.h"
#include "memory/buffer.h"

namespace aliquot {

/// Called with the accelerator as the thread's current device.
struct PageLocker {
  /// Throws if it cannot.
  void (*lock)(void* data, size_t bytes);
  void (*unlock)(void* data);
};

/// For a kind of device other than CUDA, before its first model is prepared. A kind that has none
/// gets its pinned memory from torch.
void register_page_locker(at::DeviceType type, const PageLocker* locker);

/// Zeroed, page-locked bytes. Pinning is slow, and freeing waits for all of `device`'s streams.
Buffer allocate_pinned(Ledger& ledger, Kind kind, int64_t bytes, at::Device device);

/// Pinned blocks that come and go in every step. It keeps what it has pinned for later blocks,
/// counted as buffers, and frees it with the last of them and itself. Thread-safe.
class PinnedPool : public std::enable_shared_from_this<PinnedPool> {
 public:
  PinnedPool(std::shared_ptr<Ledger> ledger, at::Device device)
      : ledger_(std::move(ledger)), device_(device) {}

  /// The block starts at a multiple of `kBlockBytes`, and is not zeroed. Copies that its last owner
  /// queued may still be using it.
  Buffer take(Kind kind, int64_t bytes);

 private:
  // Called under the mutex.
  std::vector<at::Tensor> remove_idle_slabs();
  void count_idle(int64_t change);

  std::shared_ptr<Ledger> ledger_;
  at::Device device_;
  std::mutex mutex_;
  /// By where each begins among the offsets of `unused_`. Gaps keep a block inside one slab.
  std::map<int64_t, at::Tensor> slabs_;
  int64_t next_slab_ = 0;
  Extents unused_;
  int64_t idle_bytes_ = 0;
  Ledger::Entry idle_entry_;
};

}  // namespace aliquot
