// Decides, before anything is changed, where each part of a model goes.
#pragma once

#include "comm/group.h"
#include "engine/spec.h"
#include "pipeline/cutting.h"

namespace aliquot {

struct Arranged {
  Arrangement arrangement;
  StagePlan stages;

  auto fields() { return std::tie(arrangement, stages); }
};

/// Collective, once the ranks have agreed on the blueprint. Throws OptionError on all ranks; an
/// error in the example comes out as it is on rank 0, which runs it.
Arranged arrange(const Channel& world, const ModelSpec& model, const Blueprint& blueprint);

/// The steps of that, which a plan takes too. The first leaves empty the replicas that are still to
/// be chosen. It and the second throw OptionError.
Grid make_grid(const Config& config, int ranks);
std::vector<Split> splits_of(const ModelSpec& model, const Blueprint& blueprint,
                             const Config& config);
CuttingRequest request_cuts(const Blueprint& blueprint, const std::vector<Split>& splits,
                            const Grid& grid, const Hosts& hosts, const Config& config);
std::vector<Holding> holdings_of(const StagePlan& plan, const std::vector<Split>& splits,
                                 int positions);

}  // namespace aliquot
