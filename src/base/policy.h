// Where each kind of model state lives. Nothing below the options sees a stage number.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/error.h"
#include "base/kinds.h"
#include "base/layout.h"

namespace aliquot {

enum class Placement : uint8_t { kWhole, kSharded };

/// From near to far. For a CPU model the device is the host's memory.
enum class Location : uint8_t { kDevice, kHost, kDisk };

struct Locations {
  Location weights = Location::kDevice;
  Location gradients = Location::kDevice;
  /// The master weights' low bits, and moments.
  Location optimizer = Location::kDevice;

  Location of(Kind kind) const {
    if (kind == Kind::kWeights) return weights;
    if (kind == Kind::kGradients) return gradients;
    return kind == Kind::kMaster || kind == Kind::kOptimizer ? optimizer : Location::kDevice;
  }
  Location farthest() const { return std::max({weights, gradients, optimizer}); }
  bool operator==(const Locations&) const = default;
};

struct Policy {
  Placement weights = Placement::kWhole;
  Placement gradients = Placement::kWhole;
  /// Master weights and moments.
  Placement optimizer = Placement::kWhole;
  Locations locations = {};

  /// Where gradients are whole, their sum over ranks has memory of its own, so that it can grow
  /// while a rank is still adding to its own.
  bool separate_sums = false;
  /// A parameter server: owners update while the others compute, so a rank keeps all the weights
  /// that it has fetched.
  bool served = false;
  /// Each host keeps the other hosts' weights, divided among its ranks, until they change.
  bool host_copy = false;
  /// What crosses between hosts in 8 bits.
  bool compress_weights = false;
  bool compress_gradients = false;
  /// Each of Adam's moments takes a byte.
  bool byte_moments = false;
  /// A gradient that all ranks reduce together is applied at once, and never stored.
  bool optimizer_in_backward = false;
  /// The all-gather of unsharded weights after an update is waited for only as each is used.
  bool overlap_param_gather = false;
  /// For predictions: larger units are tiled, and never whole; see Residency::tile_units_over.
  int64_t tiled_units_over = INT64_MAX;

  /// Experts stay at their homes at every stage.
  Placement weights_of(const Layout::Unit& unit) const {
    return unit.of_experts ? optimizer : weights;
  }
  Placement gradients_of(const Layout::Unit& unit) const {
    return unit.of_experts ? optimizer : gradients;
  }
};

/// The placements of a ZeRO stage. Throws OptionError unless `stage` is 0 to 3.
inline Policy zero_preset(int stage) {
  if (stage < 0 || stage > 3) {
    fail<OptionError>("stage=", stage, " is not one of 0, 1, 2 or 3; the nearest is ",
                      std::clamp(stage, 0, 3));
  }
  const auto from = [&](int first) {
    return stage >= first ? Placement::kSharded : Placement::kWhole;
  };
  return {.weights = from(3), .gradients = from(2), .optimizer = from(1)};
}

}  // namespace aliquot
