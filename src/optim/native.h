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

  explicit NativeOptimizer(Shards& shards);

  /// Collective, inside a step. Updates those of the groups' parameters that have a gradient.
  void step(const std::vector<ParameterGroup>& groups, const std::string& call);

  /// The other ranks need not call it.
  State read_state(int parameter);
  /// For all ranks to call together, between two meetings.
  void write_state(int parameter, const State& state);

 private:
  struct Progress {
    int64_t step = 0;
    int moments = 0;
  };

  Shards& shards_;
  std::vector<Progress> progress_;
};

}  // namespace aliquot
