#pragma once

#include "dispatch/layer.h"

namespace aliquot {

/// The plain tensors among a call's arguments, in order, and whether a replay could replace it.
struct Operands {
  explicit Operands(const Call& call);

  /// Whether `result` of the call has a storage that no operand has.
  bool is_new(const at::Tensor& result) const;
  /// False for a result so small beside the operands that it is not worth running them again.
  bool is_worth_dropping(const at::Tensor& result) const;

  std::vector<Operand> tensors;
  /// Replaying the call on the same values gives the same results, and does nothing else.
  bool repeatable = true;
  /// The call is random, or has an operand that is a weight or requires a gradient. Any other call
  /// may be making a buffer for a raw kernel to fill, unless its operands come from such calls.
  bool of_the_model = false;
};

/// The argument called `name`; None if the operator has no such argument.
const c10::IValue& named_argument(const Call& call, std::string_view name);

}  // namespace aliquot
