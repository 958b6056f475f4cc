#pragma once

#include "base/policy.h"

namespace aliquot {

/// What a step needs on a rank, beyond what its Layout and Policy predict.
struct StepBytes {
  /// On the device, if the optimizer's state is there and if it is offloaded.
  int64_t resident = 0;
  int64_t offloaded = 0;
  /// In the tier that the state is offloaded to.
  int64_t in_tier = 0;

  int64_t on_device(Locations locations) const {
    return locations.optimizer == Location::kDevice ? resident : offloaded;
  }
};

}  // namespace aliquot
