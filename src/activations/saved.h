// The part of saving a tensor for backward that autograd leaves to whoever sets hooks.
#pragma once

#include "dispatch/call.h"

namespace aliquot {

/// Whether dropping a saved tensor could free memory. Weights and other leaves stay anyway.
inline bool is_activation(const at::Tensor& tensor) {
  return is_plain(tensor) && !(tensor.is_leaf() && tensor.requires_grad()) && !find_tag(tensor);
}

/// What autograd would keep of `tensor`: itself, unless that would keep its own node alive.
inline at::Tensor as_autograd_keeps(const at::Tensor& tensor) {
  return tensor.is_leaf() ? tensor : tensor.tensor_data();
}

}  // namespace aliquot
