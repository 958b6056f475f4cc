// From the `tensor_plan` option to how each parameter is split.
#pragma once

#include "base/holding.h"
#include "memory/named_tensors.h"

namespace aliquot {

/// What the model's language knows of it, for the plans that are built in.
struct TensorHints {
  /// A module that multiplies by its `weight`, or looks rows up in it.
  struct Layer {
    std::string name;
    /// The weight is inputs by outputs, as an embedding's and GPT-2's are.
    bool transposed = false;
    bool embedding = false;
    /// The model calls it its input or output embedding.
    bool vocabulary = false;
    /// From the configuration of the model that it is part of; 0 if there is none.
    int64_t heads = 0;
    int64_t key_value_heads = 0;
  };

  std::vector<Layer> layers = {};
  /// Patterns for whole names of modules, and styles in Transformers' words.
  std::vector<std::pair<std::string, std::string>> own_plan = {};
};

/// For each of `parameters`, where a tied one stands under each of its names, with the same split.
/// All are whole if `ranks` is 1. Throws OptionError.
std::vector<Split> plan_splits(const NamedTensors& parameters, int ranks,
                               const std::vector<std::pair<std::string, std::string>>& plan,
                               const TensorHints& hints);

}  // namespace aliquot
