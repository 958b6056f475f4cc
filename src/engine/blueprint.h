#pragma once

#include "base/layout.h"
#include "base/patterns.h"
#include "config/compatibility.h"
#include "config/config.h"
#include "experts/modules.h"
#include "model/parameter_table.h"

namespace aliquot {

/// What `prepare` will do, worked out on one rank and before anything is changed.
struct Blueprint {
  /// Its precision is always set: "auto" becomes the narrowest in range that any parameter has.
  Config config;
  ParameterTable table;
  std::vector<ParameterSpec> specs = {};
  at::Device device = at::kCPU;
  /// fp32 values of optimizer state for each weight; a guess for an unfused optimizer.
  int moments = 0;
  bool mixed = false;
  /// Some optimizer runs its own step.
  bool unfused = false;
  /// Whether every optimizer's state can be offloaded.
  bool can_offload = true;
  /// Set if there is state already, which a budget cannot move.
  std::optional<Locations> locations = std::nullopt;
  /// All that the ranks must agree on, as lines that an error can quote.
  std::vector<std::string> fingerprint = {};
  /// None unless `experts` is set.
  std::vector<ExpertModule> experts = {};
};

/// Throws OptionError.
Blueprint make_blueprint(const ModelSpec& model, const Options& options,
                         const ParameterTable& prepared = {});

/// Finds the experts, and marks their parameters. Throws OptionError.
void add_experts(Blueprint& blueprint, const ModelSpec& model);

/// What the compatibility rules ask about the optimizer, as it now stands.
OptimizerTraits traits_of(const OptimizerSpec& optimizer);

}  // namespace aliquot
