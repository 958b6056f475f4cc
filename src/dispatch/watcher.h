// Lets the code that manages activations see what the interceptor and autograd see.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include "dispatch/operators.h"
#include "internals/arguments.h"

namespace aliquot {

class Binding;

/// An intercepted call whose weights are pinned and whose arguments have their final types.
struct OperatorCall {
  const c10::OperatorHandle& op;
  /// Those below the interceptor.
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  Role role;
  /// Of the first weight that it uses, if any.
  const Binding* binding = nullptr;
  int parameter = -1;

  /// The one before `run`, and the other after.
  Arguments arguments() const { return Arguments(stack).last(op.schema().arguments().size()); }
  Arguments results() const { return Arguments(stack).last(op.schema().returns().size()); }
  void run() const;
};

using SavedHooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

/// Called on any intercepted thread.
class Watcher {
 public:
  virtual ~Watcher() = default;
  /// Must run the call.
  virtual void run(const OperatorCall& call) = 0;
  /// For a write that no call will show.
  virtual void before_write(const at::Tensor& tensor) = 0;
  /// For a tensor that autograd is about to save, where the user has set no hooks. May be null.
  virtual SavedHooks hooks() = 0;
};

/// Once, for good.
void set_watcher(Watcher& watcher);
/// The part of that which a Diversion needs for its `hooks`.
void watch_saved_tensors();
/// From now on, backward passes that C++ starts go through `run_scaled`.
void watch_backward_passes();
/// Null until there is one.
Watcher* current_watcher();

}  // namespace aliquot
