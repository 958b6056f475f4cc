// Notices code that takes a writable pointer to a tensor's memory, as Triton and C++ kernels,
// compiled graphs, NumPy, ctypes and DLPack do. No operator and no version counter shows what such
// code writes, then or later, so the storage is *exposed* from that moment for as long as it lives.
//
// Thread-safe. A pointer may be taken on any thread and under Python's lock, so an access is only
// queued, and never waits for a lock that its consumer holds.
#pragma once

#include <c10/util/SmallVector.h>

#include "internals/arguments.h"
#include "internals/tensors.h"

namespace aliquot {

struct RawAccess {
  c10::Storage storage;
  /// The contents just before the access. May be null unless `watch_storage` was to keep them.
  c10::Storage before;
};

/// The next access to the storage of `tensor` is queued, unless it is a weight or has no data.
void watch_storage(const at::Tensor& tensor, bool keep_contents, bool is_new = false);
/// Watches an operator's fresh result, to which nothing can have a pointer yet.
inline void watch_new_storage(const at::Tensor& tensor) {
  watch_storage(tensor, false, true);
}
/// Ignores accesses to a storage that only the engine holds, until the next `watch_storage`. Gives
/// whether it was being watched.
bool stop_watching(const c10::Storage& storage);

/// Whether a writable pointer to a watched storage has been taken.
bool is_exposed(const c10::Storage& storage);
/// False if a pointer to `storage` may have been taken unseen, or has been taken.
bool is_written_only_by_operators(const c10::Storage& storage);

/// The accesses since the last call, oldest first.
std::vector<RawAccess> take_raw_accesses();
/// Quick. False if `take_raw_accesses` has nothing to do.
bool may_have_raw_accesses();

/// While it lives, pointers to the storages of `arguments` are not noticed: torch's own kernels
/// take writable ones to much that they only read.
class TrustedAccess {
 public:
  explicit TrustedAccess(ConstArguments arguments);
  TrustedAccess(const TrustedAccess&) = delete;
  TrustedAccess& operator=(const TrustedAccess&) = delete;
  ~TrustedAccess();

 private:
  c10::SmallVector<WeakStorage, 4> paused_;
};

}  // namespace aliquot
