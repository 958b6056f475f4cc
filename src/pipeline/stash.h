#pragma once

#include "dispatch/layer.h"
#include "params/binding.h"

namespace aliquot {

/// One version of the weights that this rank trains. Operators under it use these copies, and their
/// gradients go to the parameters. The parameters themselves are never put back, so autograd's
/// check for changes has nothing to object to.
class Stash final : public Layer {
 public:
  /// Copies the weights as they are now.
  explicit Stash(Binding& binding);

  void run(Call& call, const Next& next) override;

 private:
  at::Tensor stashed(const Operand& operand) const;

  const Binding& binding_;
  /// By parameter; undefined for a frozen one.
  std::vector<at::Tensor> copies_;
  Ledger::Entry entry_;
};

}  // namespace aliquot
