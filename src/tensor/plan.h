// From the `tensor_plan` option to how each parameter is sharded.
#pragma once

#include "base/placement.h"
#include "memory/named_tensors.h"

namespace aliquot {

/// What the front end knows of the model, for the built-in plans.
struct TensorHints {
  /// A module that multiplies by its `weight`, or looks rows up in it.
  struct Layer {
    std::string name;
    /// The weight is inputs by outputs, as an embedding's and GPT-2's are.
    bool transposed = false;
    bool embedding = false;
    /// The model names this module as its input or output embedding.
    bool vocabulary = false;
    /// Head counts from the enclosing model's configuration; 0 if there is none.
    int64_t heads = 0;
    int64_t key_value_heads = 0;
  };

  std::vector<Layer> layers = {};
  /// Patterns for whole names of modules, and styles in Transformers' words.
  std::vector<std::pair<std::string, std::string>> own_plan = {};
  /// Patterns for the modules that the model's own plan names as experts.
  std::vector<std::string> own_experts = {};
};

/// The sharding of each of `parameters`, where a tied one stands under each of its names. All are
/// replicated if `ranks` is 1. Throws OptionError.
std::vector<Split> plan_splits(const NamedTensors& parameters, int ranks,
                               const std::vector<std::pair<std::string, std::string>>& plan,
                               const TensorHints& hints);

}  // namespace aliquot
