// Decides, before anything is changed, where each part of a model goes.
#pragma once

#include "comm/group.h"
#include "engine/spec.h"
#include "pipeline/stage_plan.h"

namespace aliquot {

struct Arranged {
  Arrangement arrangement;
  StagePlan stages;

  auto fields() { return std::tie(arrangement, stages); }
};

/// Collective, once the ranks have agreed on the blueprint. Throws OptionError on all ranks; an
/// error in the example comes out as it is on rank 0, which runs it.
Arranged arrange(const Channel& world, const ModelSpec& model, const Blueprint& blueprint,
                 const Options& options);

}  // namespace aliquot
