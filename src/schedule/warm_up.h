// How far a pipeline rank's forward passes run ahead of its backward passes. It follows from the
// next pipeline rank's alone, so a search for replicas can work it out as it goes.
#pragma once

#include "schedule/program.h"

namespace aliquot {

struct Lead {
  int replicas = 1;
  /// The rounds of forward passes that 1F1B runs before it begins to alternate.
  int64_t warm_up = 0;

  /// The least lead that keeps the pipeline rank before this one busy, if a pipeline rank's time
  /// for a pass is in proportion to its replicas.
  Lead before(int earlier_replicas) const;
};

/// By pipeline rank.
std::vector<Lead> leads_of(const PipelineShape& shape);

/// The most stage passes that a worker at `pipeline_rank` holds at once.
int64_t passes_held(Schedule schedule, int pipeline_ranks, int chunks, int pipeline_rank, Lead lead,
                    int64_t micro_batches);

}  // namespace aliquot
