#include "dispatch/region.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>

#include "internals/backward.h"
#include "internals/nodes.h"

namespace aliquot {
namespace {

bool without_gradients() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_inference_mode();
}

/// Only a Function's forward turns off both backward and forward gradients.
bool in_forward_of_function() {
  return without_gradients() && !c10::AutogradState::get_tls_state().get_fw_grad_mode();
}

}  // namespace

uint64_t current_region() {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state().stack;
  if (!hooks.empty()) {
    const c10::SafePyObject& pack = hooks.top().first;
    return reinterpret_cast<uintptr_t>(pack.ptr(&pack.pyinterpreter()));
  }
  // A Function's forward makes no node while it runs.
  return in_forward_of_function() ? at::sequence_number::peek() + 1 : 0;
}

bool in_custom_function() {
  return in_forward_of_function() || (without_gradients() && in_backward());
}

bool in_programs_code() {
  if (!in_backward() || at::GradMode::is_enabled() || at::SavedTensorDefaultHooks::get_hooks())
    return true;
  const auto node = torch::autograd::get_current_node();
  return node && node->name().find("Checkpoint") != std::string::npos;
}

}  // namespace aliquot
