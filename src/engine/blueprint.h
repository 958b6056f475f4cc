#pragma once

#include "base/layout.h"
#include "base/patterns.h"
#include "config/config.h"
#include "model/parameter_table.h"

namespace aliquot {

/// What `prepare` will do, worked out on one rank and before anything is changed.
struct Blueprint : ParameterTable {
  using ParameterTable::ParameterTable;

  std::vector<ParameterSpec> specs;
  /// Its precision is always set: "auto" becomes the narrowest in range that any parameter has.
  Config config;
  at::Device device = at::kCPU;
  Cut cut = Cut::kEven;
  /// fp32 values of optimizer state for each weight; a guess for an unfused optimizer.
  int moments = 0;
  bool mixed = false;
  /// Some optimizer runs its own step.
  bool unfused = false;
  /// All that the ranks must agree on, as lines that an error can quote.
  std::vector<std::string> fingerprint;
};

/// Throws OptionError.
Blueprint make_blueprint(const ModelSpec& model, const Options& options);

/// Throws OptionError unless the options suit the optimizer as it now stands.
void check_optimizer(const Config& config, const OptimizerSpec& optimizer);

}  // namespace aliquot
