#pragma once

#include "gradients/access.h"
#include "internals/own_operators.h"

namespace aliquot {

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
