#pragma once

#include <ATen/core/Tensor.h>

namespace aliquot {

/// `result` is `linear(input, weight, bias)`, computed without history. Gives it one, in which the
/// weight's gradient has a node of its own with this `sequence_number`. Autograd runs the nodes
/// with higher ones first, and so those can start the all-reduce of the input's gradient, as with
/// Megatron's asynchronous all-reduce.
at::Tensor with_late_weight_gradient(const at::Tensor& result, const at::Tensor& input,
                                     const at::Tensor& weight, const at::Tensor& bias,
                                     uint64_t sequence_number);

}  // namespace aliquot
