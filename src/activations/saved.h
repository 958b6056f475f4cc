// The part of saving a tensor for backward that autograd leaves to whoever sets hooks.
#pragma once

#include "activations/value.h"

namespace aliquot {

/// Whether dropping a saved tensor could free memory. Weights and other leaves stay anyway.
bool is_activation(const at::Tensor& tensor);

/// Whether the node that is saving `tensor` is the one that made it.
bool is_own_result(const at::Tensor& tensor);

/// What autograd would keep of `tensor`: itself, unless that would keep its own node alive.
at::Tensor as_autograd_keeps(const at::Tensor& tensor);

/// Throws as autograd does if the tensor has been changed since `stamp`.
void check_unchanged(const Stamp& stamp, const at::Tensor& like);

}  // namespace aliquot
