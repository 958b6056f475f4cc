// Autograd's node hooks from lambdas. Torch's own wrapper pulls in all of compiled autograd.
#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <functional>
#include <memory>

namespace aliquot {

using TensorList = torch::autograd::variable_list;

/// Tells the engine's own hooks from the program's.
struct EngineHook {
  virtual ~EngineHook() = default;
};

inline std::unique_ptr<torch::autograd::FunctionPreHook> pre_hook(
    std::function<TensorList(const TensorList&)> body) {
  struct Hook final : torch::autograd::FunctionPreHook, EngineHook {
    std::function<TensorList(const TensorList&)> body;
    TensorList operator()(const TensorList& gradients) override { return body(gradients); }
  };
  auto hook = std::make_unique<Hook>();
  hook->body = std::move(body);
  return hook;
}

inline std::unique_ptr<torch::autograd::FunctionPostHook> post_hook(std::function<void()> body) {
  struct Hook final : torch::autograd::FunctionPostHook, EngineHook {
    std::function<void()> body;
    TensorList operator()(const TensorList& outputs, const TensorList& /*inputs*/) override {
      body();
      return outputs;
    }
  };
  auto hook = std::make_unique<Hook>();
  hook->body = std::move(body);
  return hook;
}

}  // namespace aliquot
