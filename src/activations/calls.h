// What can be told of one call of an operator from its schema and its arguments.
#pragma once

#include "dispatch/layer.h"
#include "internals/tensors.h"

namespace aliquot {

/// The plain tensors among a primitive's arguments, in order.
struct Operands {
  explicit Operands(const Call& call);

  /// Whether `result` of the call has a storage that no operand has.
  bool is_new(const at::Tensor& result) const;
  /// False for a result so small beside the operands that it is not worth running them again.
  bool is_worth_dropping(const at::Tensor& result) const;

  std::vector<Operand> tensors;
  /// Running it again on the same numbers gives the same results, and does nothing else.
  bool repeatable = true;
  /// It is random, or some operand is a weight or has a gradient. Anything else may be a blank that
  /// a kernel of the user's is about to fill unseen, unless it is made from what such a call made.
  bool of_the_model = false;
};

}  // namespace aliquot
