// Loss scaling for backward passes that the program starts with no scale of its own.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include "internals/arguments.h"
#include "internals/nodes.h"

namespace aliquot {

/// A backward pass that is about to start.
struct BackwardCall {
  torch::autograd::edge_list roots;
  /// One for each root.
  TensorList seeds;
  bool keep_graph = false;
  /// It adds to the leaves' gradients, as `backward` does. Otherwise it returns them, as `grad`
  /// does.
  bool accumulates = true;
  /// Runs it from these seeds, and gives what it returns.
  std::function<TensorList(const TensorList& seeds, bool keep_graph)> run;
};

/// Runs the pass, with the loss scale if it goes through an fp16 model that is being trained. Only
/// that model's shards get scaled gradients: hooks, other leaves and the result get true ones.
TensorList run_scaled(const BackwardCall& call);

/// `loss` may be about to start a backward pass. If that is a scaled one and the loss is not
/// finite, the step is skipped, whatever the gradients are.
void watch_loss(const at::Tensor& loss);

/// For the interceptor, with an operator's results. A leaf that is made inside a scaled pass, as by
/// a reentrant checkpoint, hands its gradient back to that pass, so it must stay scaled.
void note_results(Arguments results);

/// While it lives, this thread's backward passes start from gradients that carry `scale` already.
class ScaledAlready {
 public:
  explicit ScaledAlready(double scale);

 private:
  c10::DebugInfoGuard guard_;
};

/// While it lives, this thread holds true gradients, so a backward pass that it starts is a new
/// one.
class UnscaledScope {
 public:
  UnscaledScope();

 private:
  c10::DebugInfoGuard guard_;
};

/// The factor on the gradients of the backward pass that this thread is working for.
double backward_scale();

}  // namespace aliquot
