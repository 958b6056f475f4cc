#pragma once

// Finds a model's experts from the names and shapes of its parameters.

#include "base/layout.h"

namespace aliquot {

/// The module that holds one layer's experts.
struct ExpertModule {
  /// Whether the experts are slices of its parameters, and not modules of their own.
  bool is_stacked() const { return children.empty(); }

  std::string name;
  int count = 0;
  /// The names of the experts' modules.
  std::vector<std::string> children = {};
  /// The experts' parameters; for a stacked module, those whose first dimension counts them.
  std::vector<int> parameters = {};
  /// The parameters that a pipeline must leave in one stage with them.
  std::vector<int> uncut = {};
};

/// Gives the modules that `patterns` name, or without any those called "experts", and those that
/// match `own_plan`. It marks their parameters in `specs`. Throws OptionError.
std::vector<ExpertModule> find_experts(std::vector<ParameterSpec>& specs,
                                       const std::vector<std::string>& patterns,
                                       const std::vector<std::string>& own_plan);

}  // namespace aliquot
