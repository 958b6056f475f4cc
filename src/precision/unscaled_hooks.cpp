#include "precision/unscaled_hooks.h"

#include <ATen/TensorOperators.h>

#include "dispatch/pass_context.h"
#include "shard/arithmetic.h"

namespace aliquot {
namespace {

using torch::autograd::FunctionPostHook;
using torch::autograd::FunctionPreHook;

/// Wraps a user's hook, and owns it until it is unwrapped.
template <class Hook>
struct Unscaling : Hook {
  TensorList unscaled(TensorList gradients) const {
    for (at::Tensor& gradient : gradients) gradient = unscale(gradient, scale);
    return gradients;
  }

  TensorList rescaled(TensorList gradients, const TensorList& like) const {
    for (size_t i = 0; i < gradients.size() && i < like.size(); ++i) {
      if (gradients[i].defined()) gradients[i] = gradients[i] * scale;
      if (gradients[i].defined() && like[i].defined()) gradients[i] = gradients[i].type_as(like[i]);
    }
    return gradients;
  }

  std::unique_ptr<Hook> inner;
  const UnscaledHooks* owner = nullptr;
  double scale = 1;
};

/// A hook holds true gradients, so a backward pass that it starts is a new one.
PassContext unscaled_pass() {
  PassContext context = current_pass().without(Place::kLossScale);
  context.loss_scale = 1;
  return context;
}

struct UnscalingPreHook final : Unscaling<FunctionPreHook> {
  TensorList operator()(const TensorList& gradients) override {
    const PassScope scope(unscaled_pass());
    return rescaled((*inner)(unscaled(gradients)), gradients);
  }
};

struct UnscalingPostHook final : Unscaling<FunctionPostHook> {
  TensorList operator()(const TensorList& outputs, const TensorList& inputs) override {
    const PassScope scope(unscaled_pass());
    return rescaled((*inner)(unscaled(outputs), unscaled(inputs)), outputs);
  }
};

/// Calls `visit(hook, wrapper)` for each hook, with a null pointer of the type that would wrap it.
template <class Visit>
void for_each_hook(Node& node, const Visit& visit) {
  UnscalingPreHook* const pre = nullptr;
  for (auto& hook : node.tensor_pre_hooks()) visit(hook, pre);
  for (auto& [output, hook] : node.retains_grad_hooks()) visit(hook, pre);
  for (auto& hook : node.pre_hooks()) visit(hook, pre);
  for (auto& hook : node.post_hooks()) visit(hook, static_cast<UnscalingPostHook*>(nullptr));
}

}  // namespace

at::Tensor unscale(const at::Tensor& gradient, double scale) {
  return gradient.defined() ? gradient.to(exact_type(gradient.scalar_type())) / scale : gradient;
}

UnscaledHooks::UnscaledHooks(const std::unordered_set<Node*>& nodes, double scale) {
  for (Node* node : nodes) {
    for_each_hook(*node, [&]<class Wrapper>(auto& hook, Wrapper*) {
      // An outer pass has wrapped the hooks of the leaves that it shares with this one.
      if (scale == 1 || !hook || dynamic_cast<Wrapper*>(hook.get()) != nullptr ||
          dynamic_cast<EngineHook*>(hook.get()) != nullptr) {
        return;
      }
      auto wrapper = std::make_unique<Wrapper>();
      wrapper->inner = std::move(hook);
      wrapper->owner = this;
      wrapper->scale = scale;
      hook = std::move(wrapper);
      hooked_.push_back(node->getptr());
    });
  }
}

UnscaledHooks::~UnscaledHooks() {
  for (const NodePtr& node : hooked_) {
    for_each_hook(*node, [&]<class Wrapper>(auto& hook, Wrapper*) {
      auto* wrapper = dynamic_cast<Wrapper*>(hook.get());
      if (wrapper != nullptr && wrapper->owner == this) hook = std::exchange(wrapper->inner, {});
    });
  }
}

}  // namespace aliquot
