#include "base/policy.h"

#include <algorithm>

#include "base/error.h"

namespace aliquot {

Policy zero_preset(int stage) {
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
