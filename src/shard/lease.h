#pragma once

#include <array>
#include <exception>
#include <functional>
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
  /// One of the two tensors of Values.
  struct Part {
    at::Tensor tensor = {};
    /// This member and those below are set only if `tensor` is a staged copy.
    Staging* staging = nullptr;
    Staging::Block block = {};
    std::unique_ptr<Copy> fetch = nullptr;
    /// Where to write it back; null if it is only read.
    std::shared_ptr<Allocation> home = nullptr;
    int64_t offset = 0;
  };

  Lease() = default;
  Lease(Lease&& other) noexcept { swap(other); }
  Lease& operator=(Lease&& other) noexcept {
    swap(other);
    return *this;
  }
  /// Writes nothing back if it was never used, or ends by an exception.
  ~Lease();

  /// Waits for the fetch. Valid while the lease lasts.
  Values values();
  at::Tensor tensor() { return values().stored; }

  /// What the lease takes of the staging buffer.
  int64_t staged_bytes() const;

 private:
  friend class ShardStore;
  void swap(Lease& other) noexcept;

  std::array<Part, 2> parts_;
  /// How many exceptions were in flight when `values` was called, or -1 if it never was.
  int used_at_ = -1;
};

using Leases = std::vector<Lease>;

/// Works through `count` items in order, while prefetching the leases of the next ones, up to about
/// `ahead` bytes. `use` gets a run of items from `first` on: all of them at once if nothing has to
/// be fetched.
void stream_leases(size_t count, int64_t ahead, const std::function<Leases(size_t)>& start,
                   const std::function<void(size_t first, std::span<Leases>)>& use);

}  // namespace aliquot
