#pragma once

#include "optim/settings.h"
#include "shard/shards.h"

namespace aliquot {

/// SGD, Adam and LAMB on this rank's shards, in one pass over memory (two for LAMB).
class NativeOptimizer {
 public:
  /// One parameter's state, whole and flat.
  struct State {
    int64_t step = 0;
    std::vector<at::Tensor> moments = {};
  };

  struct Progress {
    int64_t step = 0;
    /// How many of the moment planes it has used.
    int moments = 0;
  };

  explicit NativeOptimizer(Shards& shards);

  /// Collective, inside a step. Updates those of the groups' parameters that have a gradient.
  /// `factor` is undefined, or as DeviceKernels::update has it.
  void step(const std::vector<ParameterGroup>& groups, const Assembly& assembly,
            const std::string& call, const at::Tensor& factor = {});
  /// The last step's `factor` turned out to be NaN.
  void uncount_step() { progress_ = progress_before_; }
  /// On the worker: updates this rank's piece of a span as the next step would. Not for LAMB.
  void step_span(const ParameterGroup& group, int span, const Values& gradients, double factor);

  /// A flat copy. The other ranks need not call it.
  at::Tensor read_moment(int parameter, int moment);
  /// For all ranks to call together, between two meetings.
  void write_state(int parameter, const State& state);

  Progress progress(int parameter) const { return progress_[parameter]; }
  /// As `write_state`, but the caller fills the moments that `progress` has.
  void resume(int parameter, Progress progress);

 private:
  Shards& shards_;
  std::vector<Progress> progress_;
  std::vector<Progress> progress_before_;
};

}  // namespace aliquot
