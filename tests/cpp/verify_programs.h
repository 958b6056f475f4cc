// Proves programs right by running them in the strictest way. No worker has a choice of what to do
// next, so if one run gets to the end, all do.
#pragma once

#include "schedule/program.h"

namespace aliquot {

using enum Action::Kind;

enum class Directions : uint8_t { kForward, kBoth };

/// Throws Error, saying what is wrong, unless the programs run each pass of each micro-batch once,
/// on its worker and after all that it needs, and get to the end though a send and its receive wait
/// for each other, as do the joint actions of a pipeline rank's replicas. Only a worker's sends to
/// itself do not wait. Each of the `pieces` is by worker, and must end before the next begins.
void verify_programs(const PipelineShape& shape, const std::vector<std::vector<Program>>& pieces,
                     int64_t micro_batches, Directions directions = Directions::kBoth);

}  // namespace aliquot
