// What an operator would give, found without running it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "internals/arguments.h"

namespace aliquot {

/// The same for calls that differ only in their tensors' numbers.
std::string signature_of(const c10::OperatorHandle& op, Arguments arguments);

/// Sets those arguments that name a device.
void set_devices(const c10::FunctionSchema& schema, Arguments arguments, at::Device device);

/// A tensor on the meta device with the same sizes, strides and type.
at::Tensor form_of(const at::Tensor& tensor);

/// The results, with tensors on the meta device. Throws if torch cannot tell them from the forms of
/// the arguments alone.
torch::jit::Stack result_forms(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace aliquot
