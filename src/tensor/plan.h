// From the `tensor_plan` option to how each parameter is split.
#pragma once

#include "base/holding.h"
#include "checkpoint/tensors.h"

namespace aliquot {

/// What the model's language knows of it, for the plans that are built in.
struct TensorHints {};

/// For each of `parameters`, where a tied one stands under each of its names, with the same split.
/// All are whole if `ranks` is 1. Throws OptionError.
std::vector<Split> plan_splits(const NamedTensors& parameters, int ranks,
                               const std::vector<std::pair<std::string, std::string>>& plan,
                               const TensorHints& hints);

}  // namespace aliquot
