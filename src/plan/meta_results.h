// What an operator would give, found without running it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "internals/arguments.h"

namespace aliquot {

/// A key that calls share if they differ only in their tensors' values.
std::string signature_of(const c10::OperatorHandle& op, Arguments arguments);

/// Sets those arguments that name a device.
void set_devices(const c10::FunctionSchema& schema, Arguments arguments, at::Device device);

/// A tensor on the meta device with the same sizes, strides and type.
at::Tensor meta_of(const at::Tensor& tensor);

/// The results, with tensors on the meta device. Throws if torch cannot tell them from the
/// arguments' geometry alone.
torch::jit::Stack meta_results(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace aliquot
