// The one table of what features need and exclude. It gives the errors of `prepare`, and the matrix
// in docs/reference.md, which `make generate` rewrites.
#pragma once

#include "aliquot/options.h"

namespace aliquot {

/// What the rules ask about an optimizer. The defaults break no rule.
struct OptimizerTraits {
  std::string name = {};
  /// The engine has no kernel for it, so it runs its own step.
  bool unfused = false;
  /// Unfused, and not known to update each parameter independently of the others.
  bool couples_parameters = false;
  /// False for an unfused optimizer of libtorch's, whose state the engine cannot reach.
  bool can_offload = true;
  bool is_lamb = false;
  /// Every parameter group takes the fused Adam update, without amsgrad.
  bool is_plain_adam = true;

  bool operator==(const OptimizerTraits&) const = default;
};

/// What the rules ask about besides the options. The defaults mean unknown, and break no rule.
struct ModelTraits {
  bool has_example = true;
  /// Whether the device's memory is other than the host's.
  std::optional<bool> has_host_tier = std::nullopt;
  int64_t optimizers = 1;
  OptimizerTraits optimizer = {};
};

/// What a call of `prepare` uses or not: an option, some of its values, or a kind of optimizer.
struct Feature {
  /// Its name in the docs, in Markdown.
  std::string label;
  /// The option whose value an error quotes. Empty for a feature of the optimizers.
  std::string option;
  bool (*is_used)(const Options&, const ModelTraits&);
};

struct CompatibilityRule {
  enum class Relation : uint8_t { kNeeds, kExcludes };

  Feature feature;
  /// How `feature` stands to each of `others`.
  Relation relation;
  std::vector<Feature> others;
  std::string reason;
  std::string remedy = "leave one out";
};

const std::vector<CompatibilityRule>& compatibility_rules();

/// Throws OptionError for the first rule that is broken. Every value must be in its domain. A model
/// with several optimizers takes a call for each.
void check_compatibility(const Options& options, const ModelTraits& model = {});

}  // namespace aliquot
