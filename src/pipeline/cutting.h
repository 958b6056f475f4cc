// Partitions a traced program into pipeline stages.
#pragma once

#include "pipeline/operator_graph.h"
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
  /// Sets of parameters that no cut may lie among.
  std::vector<std::vector<int>> uncut = {};
  /// `partition.cuts` is ignored; `named` gives the user's cuts.
  PartitionRequest partition;
  /// `names` and `parameters` are indexed by parameter.
  std::vector<std::string> names;
  std::vector<LayerChain::Parameter> parameters;
  std::vector<NamedCut> named;
  /// The size of a micro-batch's activations, as a fraction of the example's.
  double activation_share = 1;
  /// The fraction of saved activations that remains after recomputing and offloading.
  double kept_share = 1;
};

/// Local. Throws OptionError if there are too few places to cut, or a named cut is not allowed.
Cutting choose_cuts(const OperatorGraph& graph, const CuttingRequest& request);

}  // namespace aliquot
