// Chooses a pipeline's stages.
#pragma once

#include "pipeline/outline.h"
#include "pipeline/stage_plan.h"
#include "solver/partition.h"

namespace aliquot {

struct Cutting {
  StagePlan plan;
  std::vector<int> replicas;
};

/// A cut that the user named: the stage begins with the first use of any of `parameters`, or with
/// the last use of a tied one that has an earlier name.
struct NamedCut {
  std::string name;
  std::vector<int> parameters;
  std::vector<int> tied;
};

struct CuttingRequest {
  /// Its `cuts` are not read.
  PartitionRequest partition;
  /// By parameter.
  std::vector<std::string> names;
  std::vector<LayerChain::Parameter> parameters;
  std::vector<NamedCut> named;
  /// Activations will take this much of what they took in the example.
  double activation_share = 1;
  /// What the activations that are kept for backward can be brought down to.
  double kept_share = 1;
};

/// Throws OptionError.
Cutting choose_cuts(const ProgramOutline& outline, const CuttingRequest& request);

}  // namespace aliquot
