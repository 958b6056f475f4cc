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
  /// As kUpdate for the narrow numbers, and as kWrite for their rest.
  kWiden,
};

/// The use of a run of a plane, wherever that lives. Making it starts the fetch; ending it starts
/// the writing back, which later leases on the same numbers come after. Where the plane is at hand
/// it is only a view. It must not outlive its Store.
class Lease {
 public:
  /// The narrow numbers, or their rest.
  struct Part {
    at::Tensor tensor = {};
    /// The others are set only if `tensor` is a copy.
    Staging* staging = nullptr;
    Staging::Block block = {};
    std::unique_ptr<Copy> fetch = nullptr;
    /// Null if it is only read.
    std::shared_ptr<Room> home = nullptr;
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
  at::Tensor tensor() { return values().narrow; }

  /// What it takes of the staging buffer.
  int64_t staged_bytes() const;

 private:
  friend class Store;
  void swap(Lease& other) noexcept;

  std::array<Part, 2> parts_;
  /// How many exceptions were in flight when it was used, or -1.
  int used_at_ = -1;
};

using Leases = std::vector<Lease>;

/// Works through `count` items in order, while the leases of the next ones, up to about `ahead`
/// bytes, are being fetched. `use` gets a run of items from `first` on: all of them at once if
/// nothing has to be fetched.
void stream_leases(size_t count, int64_t ahead, const std::function<Leases(size_t)>& start,
                   const std::function<void(size_t first, std::span<Leases>)>& use);

}  // namespace aliquot
