// Runs a program without the memory or the work of its large tensors.
//
// A large tensor is *fake*: a CPU tensor on pages that are never written, and so read as zeros and
// take no memory. An operator that has one is skipped, below autograd. Small tensors are real. So
// unlike on the meta device or with torch's FakeTensor, the program takes the paths that it would
// on a CPU, masks and positions have their values, and code that reads an element gets one.
#pragma once

#include <unordered_map>

#include "dispatch/pass_context.h"

namespace aliquot {

/// Whether an operator that reads or makes `tensor` is skipped.
bool is_large(const at::Tensor& tensor);
c10::Storage fake_storage(int64_t bytes);
at::Tensor fake_like(const at::Tensor& tensor, at::ScalarType type);

/// In this thread's stack while it lives. The random state is then as it was, and a fake tensor
/// that the program has kept raises when it is read.
class FakeTensorLayer final : public Layer {
 public:
  /// `forget_error` is called after each error that is caught, for a language that keeps them.
  explicit FakeTensorLayer(std::function<void()> forget_error);
  ~FakeTensorLayer() override;

  void run(Call& call, const Next& next) override;
  /// Remembers a fake storage, to lock it at the end.
  void adopt(const c10::Storage& storage) { storages_.push_back(storage.getWeakStorageImpl()); }

 private:
  static void below_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack);
  void run_or_skip(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  std::function<void()> forget_error_;
  at::Generator generator_;
  at::Tensor random_state_;
  std::unordered_map<const c10::OperatorName*, c10::RegistrationHandleRAII> kernels_;
  /// By signature: a call's results as meta tensors, if their shapes are known.
  std::unordered_map<std::string, std::optional<torch::jit::Stack>> metas_;
  std::vector<WeakStorage> storages_;
  std::optional<PassScope> scope_;
};

}  // namespace aliquot
