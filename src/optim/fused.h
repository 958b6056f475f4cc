#pragma once

#include "optim/norm.h"
#include "optim/settings.h"

namespace aliquot {

/// Gives those of the groups' parameters that have a gradient, and marks these as applied.
std::vector<int> take_gradients(Reducer& reducer, const std::vector<ParameterGroup>& groups);

/// SGD, Adam and LAMB on this rank's shards, in one pass over memory (two for LAMB).
class FusedOptimizer {
 public:
  /// One parameter's state, whole and flat.
  struct State {
    int64_t step = 0;
    std::vector<at::Tensor> moments = {};
  };

  struct Progress {
    int64_t step = 0;
    /// How many moments the parameter has.
    int moments = 0;
  };

  /// What a step calls before and after it updates each unit, in one order on all ranks.
  struct UnitHooks {
    std::function<void(int unit)> before;
    std::function<void(int unit)> after;
  };

  explicit FusedOptimizer(Shards& shards)
      : shards_(shards), progress_(shards.layout().parameters().size()) {}

  /// Collective, inside a step. Updates those of the groups' parameters that have a gradient.
  /// `factor` is a clip factor on the device (NaN skips the update), or undefined.
  void step(const std::vector<ParameterGroup>& groups, const AllReduce& all_reduce,
            const at::Tensor& factor, const UnitHooks& hooks);
  /// Takes back the last step's counts, as its `factor` turned out to be NaN.
  void uncount_step() { progress_ = progress_before_; }
  /// On the worker: updates what this rank holds of a span as the next step would. Not for LAMB.
  void step_span(const ParameterGroup& group, int span, const Values& gradients, double factor);

  /// A flat copy. The other ranks need not call it.
  at::Tensor read_moment(int parameter, int moment);
  /// For all ranks to call together, between two barriers.
  void write_state(int parameter, const State& state);

  Progress progress(int parameter) const { return progress_[parameter]; }
  const std::vector<Progress>& progress() const { return progress_; }
  /// Allocates the moments that `progress` has, for the caller to fill, and zeroes any others. For
  /// all ranks to call together, between two barriers.
  void resume(int parameter, Progress progress);

 private:
  Shards& shards_;
  std::vector<Progress> progress_;
  std::vector<Progress> progress_before_;
};

}  // namespace aliquot
