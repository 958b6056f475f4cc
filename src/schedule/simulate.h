// Times programs as the executor runs them: transfers take no time and hold no one up, a pass waits
// for its data, and a pipeline rank's replicas begin and end a joint action together.
#pragma once

#include "schedule/program.h"

namespace aliquot {

/// The times of one micro-batch at one stage. A whole backward pass takes as long as dI plus dW.
struct PassTimes {
  double forward = 1;
  double backward_input = 1;
  double backward_weight = 1;
};

struct TimedPass {
  Action action;
  double begin = 0;
  double end = 0;
};

struct ProgramTimes {
  double makespan = 0;
  /// By worker: the part of the makespan in which it runs no pass.
  std::vector<double> idle;
  /// By worker: the most passes that are past their forward and not past all of their backward.
  std::vector<int64_t> peak_in_flight;
  /// By worker: its passes, in order.
  std::vector<std::vector<TimedPass>> passes;
};

/// `times` is by stage. The programs must be complete, and free of deadlock.
ProgramTimes time_programs(const PipelineShape& shape, const std::vector<Program>& programs,
                           const std::vector<PassTimes>& times);

}  // namespace aliquot
