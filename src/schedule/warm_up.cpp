#include "schedule/warm_up.h"

#include <algorithm>
#include <numeric>

namespace aliquot {

Lead Lead::before(int earlier_replicas) const {
  // Where the two pipeline ranks' rounds do not end together, a micro-batch waits for the rest of
  // its round on the way out and again on the way back. PipeDream's count has no such term.
  const int64_t waiting = replicas - std::gcd(replicas, earlier_replicas);
  const int64_t ahead = warm_up * replicas + 2 * waiting;
  return {earlier_replicas, 1 + (ahead + earlier_replicas - 1) / earlier_replicas};
}

std::vector<Lead> leads_of(const PipelineShape& shape) {
  std::vector<Lead> leads(shape.pipeline_ranks(), {shape.replicas.back()});
  for (int rank = shape.pipeline_ranks() - 1; rank-- > 0;)
    leads[rank] = leads[rank + 1].before(shape.replicas[rank]);
  return leads;
}

int64_t passes_held(Schedule schedule, int pipeline_ranks, int chunks, int pipeline_rank, Lead lead,
                    int64_t micro_batches) {
  if (pipeline_ranks == 1) return chunks;
  if (chunks > 1)
    return 2 * (pipeline_ranks - 1 - pipeline_rank) + (chunks - 1) * pipeline_ranks + 1;
  if (schedule == Schedule::kGPipe) return (micro_batches + lead.replicas - 1) / lead.replicas;
  if (schedule == Schedule::kZeroBubble && pipeline_rank > 0) {
    return std::max<int64_t>(lead.warm_up + 1, pipeline_ranks);
  }
  return lead.warm_up + 1;
}

}  // namespace aliquot
