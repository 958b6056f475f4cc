#pragma once

#include "dispatch/diversion.h"
#include "params/binding.h"

namespace aliquot {

/// One version of the weights that this rank trains. Operators under it use these copies, and their
/// gradients go to the parameters. The parameters themselves are never put back, so autograd's
/// check for changes has nothing to object to.
class Stash final : public Diversion {
 public:
  /// Copies the weights as they are now.
  explicit Stash(Binding& binding);

  bool take(const OperatorCall& call) override;

 private:
  at::Tensor stand_in_for(const at::Tensor& tensor) const;

  const Binding& binding_;
  /// By parameter; undefined for a frozen one.
  std::vector<at::Tensor> copies_;
  Ledger::Entry entry_;
};

}  // namespace aliquot
