#include "plan/tensor_shares.h"

namespace aliquot {

TensorShares shares_of(const ModelTrace& model, const std::vector<Split>& splits) {
  const auto of_parameter = [&](int parameter) {
    const Split& split = splits[parameter];
    if (split.is_whole()) return 1.0;
    return static_cast<double>(split.length(0)) /
           static_cast<double>(model.blueprint.specs[parameter].shape[split.dim]);
  };
  const Trace& trace = model.trace;
  TensorShares shares{std::vector(model.calls.size(), 1.0), std::vector(trace.values.size(), 1.0),
                      std::vector<int64_t>(model.forward_calls),
                      std::vector<int64_t>(model.forward_calls)};
  // By forward call: the share of the gradients that its backward makes for activations.
  std::vector<double> of_inputs(model.forward_calls, 1);
  int last_shared = -1;
  for (int op = 0; op < model.forward_calls; ++op) {
    const ModelTrace::Call& call = model.calls[op];
    double weights = 1;
    for (const int parameter : trace.operators[op].parameters)
      weights = std::min(weights, of_parameter(parameter));
    for (const int value : trace.operators[op].reads)
      of_inputs[op] = std::min(of_inputs[op], shares.values[value]);
    const double share = shares.calls[op] = std::min(weights, of_inputs[op]);
    if (share == 1) continue;

    const Split* matmul = call.summed_parameter >= 0 ? &splits[call.summed_parameter] : nullptr;
    if (matmul != nullptr && (matmul->is_whole() || matmul->dim == call.summed_dim)) {
      shares.summed_forward[op] = trace.operators[op].result_bytes;
      continue;
    }
    for (const int value : trace.operators[op].makes) shares.values[value] = share;
    // A replicated input's gradient is all-reduced, once for consecutive layers that read it.
    for (const int value : trace.operators[op].reads) {
      if (shares.values[value] < 1 || !trace.values[value].requires_grad) continue;
      const int64_t bytes = trace.values[value].bytes;
      // One that is only sliced, as a LoRA adapter's output is, has its gradient all-gathered.
      const int64_t result_bytes = trace.operators[op].result_bytes;
      if (call.tiling == TilingRule::kPointwise && result_bytes > 0 && bytes >= result_bytes) {
        shares.summed_backward[op] += bytes / 2;
      } else if (std::exchange(last_shared, value) != value) {
        shares.summed_backward[op] += bytes;
      }
    }
  }
  for (int op = model.forward_calls; op < std::ssize(model.calls); ++op) {
    const int origin = model.calls[op].origin;
    shares.calls[op] = shares.calls[origin];
    for (const int value : trace.operators[op].makes) {
      const int parameter = model.gradient_of[value];
      shares.values[value] = parameter >= 0 ? of_parameter(parameter) : of_inputs[origin];
    }
  }
  return shares;
}

}  // namespace aliquot
