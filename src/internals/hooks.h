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
    explicit Hook(decltype(body) given) : body(std::move(given)) {}
    TensorList operator()(const TensorList& gradients) override { return body(gradients); }
  };
  return std::make_unique<Hook>(std::move(body));
}

inline std::unique_ptr<torch::autograd::FunctionPostHook> post_hook(std::function<void()> body) {
  struct Hook final : torch::autograd::FunctionPostHook, EngineHook {
    std::function<void()> body;
    explicit Hook(decltype(body) given) : body(std::move(given)) {}
    TensorList operator()(const TensorList& outputs, const TensorList& /*inputs*/) override {
      body();
      return outputs;
    }
  };
  return std::make_unique<Hook>(std::move(body));
}

}  // namespace aliquot
