// The part of saving a tensor for backward that autograd leaves to whoever sets hooks.
#pragma once

#include "dispatch/layer.h"

namespace aliquot {

/// Whether dropping a saved tensor could free memory. Weights and other leaves stay anyway.
inline bool is_activation(const at::Tensor& tensor) {
  return is_plain(tensor) && !(tensor.is_leaf() && tensor.requires_grad()) && !find_tag(tensor);
}

/// What autograd would keep of `tensor`: itself, unless that would keep its own node alive.
inline at::Tensor as_autograd_keeps(const at::Tensor& tensor) {
  return tensor.is_leaf() ? tensor : tensor.tensor_data();
}

/// The hooks of one saved tensor: `pack(tensor)` keeps it, and `unpack()` gives it back.
template <class Pack, class Unpack>
SavedHooks saved_hooks(Pack pack, Unpack unpack) {
  struct Hooks final : torch::autograd::SavedVariableHooks {
    Hooks(Pack pack, Unpack unpack) : pack(std::move(pack)), unpack(std::move(unpack)) {}
    void call_pack_hook(const at::Tensor& tensor) override { pack(tensor); }
    at::Tensor call_unpack_hook() override { return unpack(); }
    Pack pack;
    Unpack unpack;
  };
  return std::make_unique<Hooks>(std::move(pack), std::move(unpack));
}

}  // namespace aliquot
