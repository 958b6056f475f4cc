// [Note: state buffers]
// A unit (FSDP's flat parameter; see Layout) has one flat *state buffer* for each StateKind, with
// an element for each of the unit's. The Policy says whether a rank holds all of a buffer or only
// its shard, and in which tier.
#pragma once

#include <array>

#include "base/layout.h"
#include "base/policy.h"
#include "comm/shared_memory.h"
#include "memory/tiers.h"
#include "shard/lease.h"

namespace aliquot {

/// Each `LowBits` kind widens the kind before it to fp32; see [Note: low bits].
enum class StateKind : uint8_t {
  kWeights,
  kWeightsLowBits,
  /// See MasterBackup.
  kBackup,
  kBackupLowBits,
  /// The gradients' sum over ranks. Always sharded.
  kGradients,
  kGradientsLowBits,
  /// The *local buffer*: this rank's own gradients, where they are unsharded until the step.
  kLocal,
  kLocalLowBits,
  kFirstMoment,
  kSecondMoment,
  /// AMSGrad's max_exp_avg_sq.
  kLargestMoment,
};

inline StateKind moment_state_kind(int index) {
  return static_cast<StateKind>(static_cast<int>(StateKind::kFirstMoment) + index);
}

/// The state buffers that this rank holds; see [Note: state buffers].
///
/// A buffer exists from its first use, so a frozen unit has weights alone. The worker thread
/// touches the gradient buffers only in a reduction round; the training thread changes the others
/// only inside a collective call, when no rank is reading.
class ShardStore {
 public:
  /// Consecutive elements of one parameter, in one bucket.
  struct Piece {
    int span = 0;
    /// Counted from the start of the unit, and from that of the parameter.
    Range range;
    Range in_parameter;
  };

  /// `folder` is the disk tier's. `on_failure` must end the job, as state has been lost.
  ShardStore(Layout layout, Policy policy, int rank, at::Device device,
             const std::optional<std::filesystem::path>& folder, OnTierFailure on_failure);

  const Layout& layout() const { return layout_; }
  const Policy& policy() const { return policy_; }
  int rank() const { return rank_; }
  at::Device device() const { return device_; }
  /// Counts the device's memory. Each tier has its own.
  const std::shared_ptr<Ledger>& ledger() const { return ledger_; }
  /// Zeroed memory on the device, which the ledger counts among the buffers.
  Buffer new_buffer(int64_t size, at::ScalarType element = at::kByte) const {
    return allocate(*ledger_, Kind::kBuffers, size, element, device_);
  }
  const Tiers& tiers() const { return tiers_; }
  /// Made at the first call. Null for the device, and for a tier that this model cannot have.
  Tier* tier(Location location) const { return tiers_.find(location); }

  /// Moves the weights to shared memory, where each rank writes its shard and reads them all.
  void share_weights(const std::shared_ptr<SharedMemory>& memory);

  /// Moves the weights and their low bits between tiers, a bucket at a time; the weights to shared
  /// memory if that is given. The store must have weights alone, and no lease may be out.
  void relocate(Locations locations, const std::shared_ptr<SharedMemory>& memory);
  bool has_weights_alone() const;

  at::ScalarType type(StateKind state_kind, int unit) const;
  /// Whether the buffer holds 8-bit moments.
  bool is_coded(StateKind state_kind) const {
    return state_kind >= StateKind::kFirstMoment && policy_.byte_moments;
  }
  /// Gives 8-bit moments in fp32, and any other buffer's elements as they are.
  at::Tensor decoded(StateKind state_kind, const at::Tensor& stored) const;
  /// The inverse of `decoded`. 8-bit moments are rounded to the nearest, and are on the CPU.
  at::Tensor coded(StateKind state_kind, const at::Tensor& values) const;
  bool has(StateKind state_kind, int unit) const { return slot(state_kind, unit).exists(); }
  /// Makes the buffer, zeroed, if it is not there. New low bits do not change the weights' values.
  void ensure(StateKind state_kind, int unit);
  /// Gives a unit's weights low bits if they are 16-bit, and says whether they are.
  bool ensure_low_bits(int unit);
  void release(StateKind state_kind, int unit) { slot(state_kind, unit) = {}; }

  /// Makes every unit's weights, with low bits where they are trained in 16 bits. On a CPU they
  /// take no memory until they are written.
  void ensure_weights();

  /// Makes the local buffer. Unless the policy has `separate_sums`, the gradient shard aliases this
  /// rank's slices of it, which saves memory.
  void overlay_gradients(int unit);
  /// Ends the aliasing of `overlay_gradients`, before the two buffers are to hold different values.
  void separate_gradients(int unit);

  /// Whether all of a unit can be read here.
  bool is_whole(StateKind state_kind, int unit) const { return slot(state_kind, unit).whole; }
  bool is_offloaded(StateKind state_kind) const;
  Placement placement(StateKind state_kind, int unit) const;
  /// Where these elements of a unit's weights lie in its buffer, if this rank has them in one
  /// piece.
  std::optional<Range> find_weights(int unit, Range range) const;
  /// Whether it has them so, and on the device.
  bool is_at_hand(int unit, Range range) const {
    return !is_offloaded(StateKind::kWeights) && find_weights(unit, range);
  }
  /// Whether two buffers are the same memory.
  bool coincide(StateKind one, StateKind other, int unit) const;

  /// `range` lies in `bucket`, and in this rank's slice of it if the buffer is sharded. A `wide`
  /// lease has the low bits too. The elements come to the device, or else to `where`, the CPU.
  Lease lease(StateKind state_kind, bool wide, int bucket, Range range, Access access,
              std::optional<at::Device> where = std::nullopt) const;
  Lease lease(StateKind state_kind, bool wide, const Piece& piece, Access access,
              std::optional<at::Device> where = std::nullopt) const {
    return lease(state_kind, wide, layout_.spans()[piece.span].bucket, piece.range, access, where);
  }
  /// The piece's weights, with their low bits if they have any.
  Lease lease_masters(const Piece& piece, Access access,
                      std::optional<at::Device> where = std::nullopt) const;
  /// How far `stream_leases` may prefetch, and leave as much staging memory for write-backs.
  int64_t bytes_ahead() const { return cpu_staging_.capacity() * 2 / 5; }
  /// Waits for what leases are writing back, and throws if that failed.
  void finish_writes();

  /// Reads a range of a buffer as it is held: a view, or a copy if the buffer is offloaded.
  at::Tensor read(StateKind state_kind, int unit, Range range) const;
  /// Starts to read an unsharded buffer that is offloaded.
  std::unique_ptr<Copy> start_copy(StateKind state_kind, int unit, Range range,
                                   at::Tensor into) const;

  /// The part of a span that this rank is to write, under `placement`.
  Range held(Placement placement, int span) const;
  /// What this rank holds of a parameter under `placement`, in pieces of at most `most` elements.
  std::vector<Piece> pieces(int parameter, Placement placement, int64_t most = INT64_MAX) const;

  /// Sets what this rank holds of a parameter's master weights from the whole, flat `value`.
  void write_weights(int parameter, const at::Tensor& value);
  /// Sets a parameter's elements in one state buffer from the whole, flat `value`.
  void write(StateKind state_kind, int parameter, const at::Tensor& value);
  /// Stores an edit in the weights' dtype. If `value` lacks low bits, equal elements keep theirs.
  void write_edit(int parameter, const Values& value);

 private:
  struct Slot {
    /// Undefined if the state is offloaded, and so in a tier's allocation.
    Buffer buffer;
    std::shared_ptr<Allocation> allocation;
    bool whole = false;

    bool exists() const { return allocation || buffer.tensor.defined(); }
  };

  const Slot& slot(StateKind state_kind, int unit) const {
    return slots_[unit][static_cast<size_t>(state_kind)];
  }
  Slot& slot(StateKind state_kind, int unit) {
    return slots_[unit][static_cast<size_t>(state_kind)];
  }

  Slot make_slot(StateKind state_kind, int unit);
  /// Copies over what this rank holds, if the buffer exists.
  void replace(StateKind state_kind, int unit, Slot fresh);
  /// Gives the elements of one buffer: a view, or a staged copy that `lease` keeps.
  at::Tensor borrow(Lease& lease, const Slot& found, StateKind state_kind, int bucket, Range range,
                    Access access, at::Device where) const;

  Layout layout_;
  Policy policy_;
  int rank_;
  at::Device device_;
  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
  mutable Tiers tiers_;
  std::vector<std::array<Slot, static_cast<size_t>(StateKind::kLargestMoment) + 1>> slots_;
  mutable Staging staging_;
  /// For an accelerator whose update runs on the CPU. It has one thread's capacity.
  mutable Staging cpu_staging_;
};

}  // namespace aliquot
