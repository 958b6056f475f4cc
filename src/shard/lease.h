#pragma once

#include <functional>
#include <list>
#include <span>

#include "memory/staging.h"
#include "shard/arithmetic.h"

namespace aliquot {

enum class Access : uint8_t {
  kRead,
  /// Every element is set, so none is fetched.
  kWrite,
  kUpdate,
  /// kUpdate for the 16-bit tensor, and kWrite for its low bits.
  kWiden,
};

/// Access to a range of a state buffer, in whatever tier that lives. Making a lease starts the
/// fetch; ending it starts the write-back, which later leases on those elements come after. Where
/// the buffer is not offloaded it is only a view. It must not outlive its ShardStore.
class Lease {
 public:
  /// Waits for the fetch. Valid while the lease lasts.
  Values values();
  at::Tensor tensor() { return values().stored; }

  /// What the lease takes of the staging buffer.
  int64_t staged_bytes() const;

 private:
  friend class ShardStore;

  /// A copy of offloaded elements, in the staging buffer.
  struct Staged {
    /// Writes nothing back if the copy was never used, or ends by an exception.
    ~Staged();

    Staging* staging = nullptr;
    Staging::Block block;
    at::Tensor tensor;
    std::unique_ptr<Copy> fetch;
    /// Where to write it back; null if it is only read.
    std::shared_ptr<Allocation> home;
    int64_t offset = 0;
    /// How many exceptions were in flight when `values` was called, or -1 if it never was.
    int used_at = -1;
  };

  Values values_;
  std::list<Staged> copies_;
};

using Leases = std::vector<Lease>;

/// Works through `count` items in order, prefetching about `ahead` bytes of the next ones' leases.
/// `use` gets a run of items from `first` on: all of them at once if nothing has to be fetched.
void stream_leases(size_t count, int64_t ahead,
                   const std::function<void(size_t item, Leases& into)>& start,
                   const std::function<void(size_t first, std::span<Leases>)>& use);

}  // namespace aliquot
