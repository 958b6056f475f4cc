#pragma once

#include <c10/core/InferenceMode.h>

#include "gradients/access.h"
#include "internals/keys.h"

namespace aliquot {

/// While it lives, this thread's operators are the engine's own, whatever modes the program has
/// set.
class OwnOperators {
  c10::InferenceMode ordinary_{false};
  at::NoGradGuard no_grad_;
  Unintercepted plain_;
  NoAutocast exact_;
};

/// An argument of an operator that is a placeholder gradient, or a view of one.
struct GradientOperand {
  /// Nothing for any other tensor, and for a model that keeps no gradients. Throws if the gradient
  /// cannot be used now.
  static std::optional<GradientOperand> of(const at::Tensor& tensor);

  /// Whether it has each of the gradient's elements once, in any order.
  bool is_whole() const;
  /// An ordinary tensor for all of the placeholder's storage, flat.
  at::Tensor gather() const;
  /// This rank's local elements, flat, of `dense`, whose memory is laid out as the placeholder's.
  at::Tensor local_elements(const at::Tensor& dense) const;

  std::shared_ptr<GradientAccess> access;
  int parameter = 0;
  at::Tensor tensor;
};

}  // namespace aliquot
