#pragma once

#include "dispatch/layer.h"
#include "params/sharded_params.h"

namespace aliquot {

/// PipeDream's weight stashing: one version of the weights that this rank trains. Operators under
/// this layer read the copies, and their gradients go to the parameters. The parameters are never
/// rolled back, so autograd's version check has nothing to object to.
class Stash final : public Layer {
 public:
  /// Copies the weights as they are now.
  explicit Stash(ShardedParams& params);

  void run(Call& call, const Next& next) override;

 private:
  const ShardedParams& params_;
  /// Indexed by parameter; undefined for a frozen one.
  std::vector<at::Tensor> copies_;
  Ledger::Entry entry_;
};

}  // namespace aliquot
