// Decides, before anything is changed, where each part of a model goes.
#pragma once

#include "comm/communicator.h"
#include "engine/blueprint.h"
#include "pipeline/cutting.h"

namespace aliquot {

struct Arranged {
  Arrangement arrangement;
  StagePlan stages;
  /// Each rank has its own, from the blueprint.
  std::vector<ExpertModule> experts = {};

  auto fields() { return std::tie(arrangement, stages); }
};

/// Collective, once the ranks have agreed on the blueprint. Throws OptionError on all ranks; an
/// error in the example comes out as it is on rank 0, which runs it.
Arranged arrange(const Communicator& world, const ModelSpec& model, const Blueprint& blueprint);

/// Leaves the replicas empty if they are still to be chosen. Throws OptionError.
Grid make_grid(const Config& config, int ranks);
/// By parameter: its tensor-parallel sharding. Throws OptionError.
std::vector<Split> splits_of(const ModelSpec& model, const Blueprint& blueprint,
                             const Config& config);
/// What `choose_cuts` needs to know of the model and the cluster.
CuttingRequest request_cuts(const Blueprint& blueprint, const std::vector<Split>& splits,
                            const Grid& grid, const Hosts& hosts, const Config& config);
/// By parameter: the pipeline ranks that hold it, and its tensor-parallel sharding.
std::vector<ParameterPlacement> placements_of(const StagePlan& plan,
                                              const std::vector<Split>& splits, int pipeline_ranks);

}  // namespace aliquot
