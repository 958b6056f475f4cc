#include "pipeline/stash.h"

#include "internals/nodes.h"
#include "internals/storage.h"

namespace aliquot {

Stash::Stash(ShardedParams& params)
    : Layer(Place::kWeightStash), params_(params), copies_(params.weights().count()) {
  const at::NoGradGuard no_grad;
  int64_t bytes = 0;
  for (int parameter = 0; parameter < std::ssize(copies_); ++parameter) {
    const at::Tensor& weights = params.weights().tensor(parameter);
    if (weights.numel() == 0 || !params.weights().user_tensor(parameter).requires_grad()) continue;
    copies_[parameter] = weights.clone();
    bytes += static_cast<int64_t>(weights.nbytes());
  }
  entry_ = params.shards().store().ledger()->record(Kind::kWeights, bytes, true);
}

void Stash::run(Call& call, const Next& next) {
  if (call.info.role != Role::kOrdinary || !call.has_descriptors()) return next(call);
  call.replace_operands([&](const Operand& operand) {
    const auto& [tensor, position, usage, tag] = operand;
    // An operand that is viewed or written stays the parameter itself.
    if (usage != Usage::kRead || !tag || tag->non_local || tag->gradient ||
        tag->owner.lock().get() != &params_ || !copies_[tag->parameter].defined()) {
      return operand.tensor;
    }
    at::Tensor copy = on_storage(tensor, copies_[tag->parameter].storage());
    if (is_recorded(tensor)) {
      give_history(copy, make_node("StashedWeights", {gradient_edge(tensor)},
                                   [](TensorList gradients) { return gradients; }));
    }
    return copy;
  });
  next(call);
}

}  // namespace aliquot
