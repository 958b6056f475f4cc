#pragma once

#include "model/state.h"

namespace torch::optim {
class Optimizer;
}

namespace aliquot {

/// A torch::optim optimizer, as a Runtime needs to see it.
class CppOptimizer {
 public:
  /// Throws OptionError if it cannot be sharded.
  explicit CppOptimizer(torch::optim::Optimizer& optimizer);

  torch::optim::Optimizer& get() const { return optimizer_; }
  OptimizerSpec describe() const;
  /// Whether every rank keeps all of its state. Only libtorch's own classes are known to update
  /// each parameter apart from the others.
  bool runs_whole() const;

  /// Throws unless its options and state are of types that libtorch has.
  OptimizerState state() const;
  /// `owns` says whose state this rank keeps, unless it runs whole.
  void restore(const OptimizerState& state,
               const std::function<bool(const at::Tensor&)>& owns) const;

 private:
  torch::optim::Optimizer& optimizer_;
  bool fused_;
};

}  // namespace aliquot
