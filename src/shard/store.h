#pragma once

#include <array>

#include "base/layout.h"
#include "base/policy.h"
#include "comm/segment.h"
#include "memory/buffer.h"
#include "shard/arithmetic.h"

namespace aliquot {

/// One number for each element of a unit. A `Rest` plane widens the one before it.
enum class Plane : uint8_t {
  kWeights,
  kWeightsRest,
  /// The sum over ranks. Always sharded.
  kGradients,
  kGradientsRest,
  /// This rank's own sum, where gradients are whole and reduced only at a step.
  kLocal,
  kLocalRest,
  kFirstMoment,
  kSecondMoment,
  kLargestMoment,
};

inline Plane moment_plane(int index) {
  return static_cast<Plane>(static_cast<int>(Plane::kFirstMoment) + index);
}

/// The model state that this rank holds: for each unit and plane, its shard or the whole.
///
/// A plane exists from its first use, so a frozen unit has weights alone. The worker thread touches
/// the gradient planes only in a round; the training thread changes the others only inside a
/// collective call, when no rank is reading.
class Store {
 public:
  Store(Layout layout, Policy policy, int rank, at::Device device);

  const Layout& layout() const { return layout_; }
  const Policy& policy() const { return policy_; }
  int rank() const { return rank_; }
  at::Device device() const { return device_; }
  const std::shared_ptr<Ledger>& ledger() const { return ledger_; }

  /// Puts the weights in `segment` from `offset` on: each rank writes its shard and reads them all.
  void share_weights(const std::shared_ptr<Segment>& segment, int64_t offset);
  static int64_t shared_weight_bytes(const Layout& layout);

  at::ScalarType type(Plane plane, int unit) const;
  bool has(Plane plane, int unit) const { return slot(plane, unit).buffer.tensor.defined(); }
  /// Makes the plane, zeroed, if it is not there. A new kWeightsRest leaves the weights' values be.
  void ensure(Plane plane, int unit);

  /// For every unit, with the rest where it is trainable. On a CPU they take no memory until they
  /// are written.
  void ensure_weights();

  /// Makes the gradient shard the local plane's own slices, which saves its memory. That holds
  /// until `separate_gradients`, which must come before the two are to hold different numbers.
  void overlay_gradients(int unit);
  void separate_gradients(int unit);

  /// Whether all of a unit can be read here.
  bool is_whole(Plane plane, int unit) const { return slot(plane, unit).whole; }
  const at::Tensor& whole(Plane plane, int unit) const { return slot(plane, unit).buffer.tensor; }

  /// `range` lies in `bucket`, and in this rank's slice of it unless the plane is whole.
  at::Tensor view(Plane plane, int bucket, Range range) const;
  /// With the plane's rest, if it is `wide`.
  Values values(Plane plane, bool wide, int bucket, Range range) const;

  /// The part of a span that this rank is to write, under `placement`.
  Range held(Placement placement, int span) const;

  /// Sets what this rank holds of a parameter's weights, or of a moment, from the whole, flat
  /// value.
  void write_weights(int parameter, const at::Tensor& value);
  void write_moment(int parameter, int moment, const at::Tensor& value);
  /// For a value in the weights' own type. Without its rest, unchanged elements keep theirs.
  void write_edit(int parameter, const Values& value);

 private:
  struct Slot {
    Buffer buffer;
    bool whole = false;
  };

  const Slot& slot(Plane plane, int unit) const { return slots_[unit][static_cast<size_t>(plane)]; }
  Slot& slot(Plane plane, int unit) { return slots_[unit][static_cast<size_t>(plane)]; }
  Placement placement(Plane plane) const;

  Layout layout_;
  Policy policy_;
  int rank_;
  at::Device device_;
  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
  std::vector<std::array<Slot, static_cast<size_t>(Plane::kLargestMoment) + 1>> slots_;
};

}  // namespace aliquot
