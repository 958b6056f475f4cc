// The part of saving a tensor for backward that autograd leaves to whoever sets hooks.
#pragma once

#include "activations/value.h"

namespace aliquot {

/// Whether letting go of it could free memory. Weights and other leaves stay in any case.
bool is_activation(const at::Tensor& tensor);

/// Whether the node that is saving it is the one that made it.
bool is_own_result(const at::Tensor& tensor);

/// What autograd would keep of it: the tensor, unless that would keep its own node alive.
at::Tensor as_autograd_keeps(const at::Tensor& tensor);

/// Throws as autograd does if the tensor has been changed since `stamp`.
void check_unchanged(const Stamp& stamp, const at::Tensor& like);

}  // namespace aliquot
