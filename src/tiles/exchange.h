#pragma once

// Brings each rank what it is about to read of the others' parts; see [Note: context parallelism].

#include "comm/launcher.h"
#include "tiles/sweep.h"

namespace aliquot::tiles {

/// While it lives, what was borrowed can be read.
using Loan = std::shared_ptr<void>;

/// Collective. `wanted(rank)` is what that rank will read. The last of it may still be on its way,
/// and is waited for when it is first read. Partial sums that are wanted are all-reduced.
[[nodiscard]] Loan borrow(ContextGroup& group, const std::function<Regions(int rank)>& wanted);
/// For a sweep of which each rank runs its part; without a split, all of it.
[[nodiscard]] Loan borrow_for_parts(const Sweep& sweep, const Sharding& sharding);
/// For regions that all ranks read. It does nothing under LocalReads.
[[nodiscard]] Loan borrow_on_all(const Regions& regions);

/// While one lives, this rank reads by itself: what it holds, and what it has borrowed. Needs a
/// Session.
class LocalReads {
 public:
  LocalReads() { ++depth(); }
  LocalReads(const LocalReads&) = delete;
  LocalReads& operator=(const LocalReads&) = delete;
  ~LocalReads() { --depth(); }

  static bool are_on() { return depth() > 0; }

 private:
  static int& depth();
};

/// A tensor that goes from one rank of a group to another.
struct Parcel {
  int from = 0;
  int to = 0;
  Shape sizes;
  at::TensorOptions options;
};

/// An all-to-all of tiles that has been started.
struct Delivery {
  /// By parcel: contiguous tensors for those that come to this rank, once `await` has returned.
  Tiles tiles;
  Await await = [] {};
};

/// Collective: all ranks give the same `parcels`. `contents` gives those that this rank sends.
Delivery start_delivery(const ContextGroup& group, std::span<const Parcel> parcels,
                        const std::function<at::Tensor(size_t parcel)>& contents);

/// The name of the running operator's collectives, for errors.
std::string collective_name();

}  // namespace aliquot::tiles
