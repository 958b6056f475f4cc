#include "precision/unscaled_hooks.h"

#include <ATen/TensorOperators.h>

#include "dispatch/pass_context.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

/// Wraps a user's hook, and owns it until it is unwrapped. A post-hook has one list in `Inputs`.
template <class Hook, class... Inputs>
struct Unscaling final : Hook {
  Unscaling(std::unique_ptr<Hook> hook, double scale) : inner(std::move(hook)), scale(scale) {}

  TensorList operator()(const TensorList& gradients, const Inputs&... inputs) override {
    // The hook holds true gradients, so a backward pass that it starts is a new one.
    PassContext context = current_pass().without(Place::kLossScale);
    context.loss_scale = 1;
    const PassScope scope(context);
    TensorList results = (*inner)(unscaled(gradients), unscaled(inputs)...);
    for (size_t i = 0; i < results.size() && i < gradients.size(); ++i) {
      if (!results[i].defined()) continue;
      results[i] = results[i] * scale;
      if (gradients[i].defined()) results[i] = results[i].type_as(gradients[i]);
    }
    return results;
  }

  TensorList unscaled(TensorList gradients) const {
    for (at::Tensor& gradient : gradients) gradient = unscale(gradient, scale);
    return gradients;
  }

  std::unique_ptr<Hook> inner;
  double scale;
};

template <class Hook>
using WrapperOf = std::conditional_t<std::is_same_v<Hook, torch::autograd::FunctionPreHook>,
                                     Unscaling<Hook>, Unscaling<Hook, TensorList>>;

template <class Visit>
void for_each_hook(Node& node, const Visit& visit) {
  for (auto& hook : node.tensor_pre_hooks()) visit(hook);
  for (auto& [output, hook] : node.retains_grad_hooks()) visit(hook);
  for (auto& hook : node.pre_hooks()) visit(hook);
  for (auto& hook : node.post_hooks()) visit(hook);
}

/// Searches for the wrapper, as the program may have added or removed hooks since it was made.
void unwrap_hook(Node& node, const void* address) {
  for_each_hook(node, [&]<class Hook>(std::unique_ptr<Hook>& hook) {
    auto* wrapper = dynamic_cast<WrapperOf<Hook>*>(hook.get());
    if (wrapper == address) hook = std::exchange(wrapper->inner, {});
  });
}

}  // namespace

at::Tensor unscale(const at::Tensor& gradient, double scale) {
  return gradient.defined() ? gradient.to(exact_type(gradient.scalar_type())) / scale : gradient;
}

std::vector<std::shared_ptr<void>> unscale_hooks(const std::unordered_set<Node*>& nodes,
                                                 double scale) {
  std::vector<std::shared_ptr<void>> guards;
  for (Node* node : nodes) {
    for_each_hook(*node, [&]<class Hook>(std::unique_ptr<Hook>& hook) {
      // An outer pass has wrapped the hooks of the leaves that it shares with this one.
      if (scale == 1 || !hook || dynamic_cast<WrapperOf<Hook>*>(hook.get()) != nullptr ||
          dynamic_cast<EngineHook*>(hook.get()) != nullptr) {
        return;
      }
      auto wrapper = std::make_unique<WrapperOf<Hook>>(std::move(hook), scale);
      guards.emplace_back(
          wrapper.get(), [owner = node->getptr()](void* address) { unwrap_hook(*owner, address); });
      hook = std::move(wrapper);
    });
  }
  return guards;
}

}  // namespace aliquot
