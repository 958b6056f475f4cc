// Where each kind of model state lives. Nothing below the options sees a stage number.
#pragma once

#include <cstdint>

namespace aliquot {

enum class Placement : uint8_t { kWhole, kSharded };

struct Policy {
  Placement weights = Placement::kWhole;
  Placement gradients = Placement::kWhole;
  /// Master weights and moments.
  Placement optimizer = Placement::kWhole;
};

/// The placements of a ZeRO stage. Throws OptionError unless `stage` is 0 to 3.
Policy zero_preset(int stage);

}  // namespace aliquot
