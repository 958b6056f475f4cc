#include "pipeline/stash.h"

#include "internals/nodes.h"
#include "internals/storage.h"
#include "pipeline/program_call.h"

namespace aliquot {

Stash::Stash(Binding& binding) : binding_(binding), copies_(binding.weights().count()) {
  const at::NoGradGuard no_grad;
  int64_t bytes = 0;
  for (int parameter = 0; parameter < std::ssize(copies_); ++parameter) {
    const at::Tensor& weights = binding.weights().tensor(parameter);
    if (weights.numel() == 0 || !binding.weights().shown(parameter).requires_grad()) continue;
    copies_[parameter] = weights.clone();
    bytes += static_cast<int64_t>(weights.nbytes());
  }
  entry_ = binding.shards().store().ledger()->record(Kind::kWeights, bytes, true);
}

at::Tensor Stash::stand_in_for(const at::Tensor& tensor) const {
  const std::optional<Tag> tag = find_tag(tensor);
  if (!tag || tag->hollow || tag->gradient || tag->owner.lock().get() != &binding_ ||
      !copies_[tag->parameter].defined()) {
    return tensor;
  }
  if (!tensor.is_cpu() && current_region() != 0) {
    refuse_to_split(
        "on an accelerator, a checkpointed function would be run again on newer weights "
        "than its forward pass had; use activations=\"recompute\" in its place");
  }
  at::Tensor copy = on_storage(tensor, copies_[tag->parameter].storage());
  if (tensor.requires_grad() && c10::GradMode::is_enabled()) {
    give_history(copy, make_node("StashedWeights", {gradient_edge(tensor)},
                                 [](TensorList gradients) { return gradients; }));
  }
  return copy;
}

bool Stash::take(const OperatorCall& call) {
  if (call.role != Role::kOrdinary) return false;
  replace_tensors(call.arguments(), [&](size_t position, const at::Tensor& tensor) {
    // What is viewed or written stays the parameter itself.
    return call.op.schema().arguments()[position].alias_info() != nullptr ? tensor
                                                                          : stand_in_for(tensor);
  });
  return false;
}

}  // namespace aliquot
