// Starts backward passes from edges, and adds two hooks that autograd lacks. The first use of
// either hook puts a thin Engine in front of autograd's default one, for good.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include "internals/hooks.h"

namespace aliquot {

/// The edges at which a backward pass starts, and a gradient for each.
struct Seeds {
  std::vector<torch::autograd::Edge> edges;
  TensorList gradients;
};

/// Accumulates into the leaves' gradients, as `torch.autograd.backward` does.
void run_backward(const Seeds& seeds, bool keep_graph = false);

using SavedHooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

/// `make` is asked for each tensor that autograd saves where the user has set no hooks, and may
/// give null. Torch's own stack of hooks takes only Python functions, and torch.func refuses to run
/// while it has any.
void set_default_saved_hooks(SavedHooks (*make)());

/// A backward pass that is about to start.
struct BackwardCall {
  std::vector<torch::autograd::Edge> roots;
  /// One gradient for each root.
  TensorList seeds;
  bool keep_graph = false;
  /// The pass adds to the leaves' gradients, as `backward` does; `grad` returns them instead.
  bool accumulates = true;
  /// Runs the pass from these seeds, and gives what it returns.
  std::function<TensorList(const TensorList& seeds, bool keep_graph)> run;
};

/// Backward passes that C++ starts go through `run`. Python's do not use the default engine.
void wrap_backward_passes(TensorList (*run)(const BackwardCall& call));

}  // namespace aliquot
