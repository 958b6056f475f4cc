#include "graph/recorded_call.h"

#include <c10/util/ScopeExit.h>

#include "base/error.h"
#include "graph/move_aside.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"

namespace aliquot {

void RecordedCall::Settings::apply() const {
  c10::set_default_dtype(default_dtype);
  at::globalContext().setUserEnabledMkldnn(mkldnn);
  at::globalContext().setUserEnabledCuDNN(cudnn);
}

RecordedCall::RecordedCall(const Call& call, std::optional<at::Generator> generator,
                           InputMap constant)
    : op_(call.op),
      arguments_(call.arguments().begin(), call.arguments().end()),
      generator_(std::move(generator)) {
  replace_tensors(arguments_, [&](size_t, const at::Tensor& tensor) {
    // A copy of a Python scalar would take part in type promotion as a tensor.
    at::Tensor kept = is_wrapped_number(tensor) ? tensor : at::Tensor();
    if (constant && !kept.defined()) kept = constant(kept_.size(), tensor);
    kept_.push_back(kept.defined());
    if (kept.defined()) return kept;
    at::Tensor meta = meta_like(tensor);
    meta.storage().set_nbytes(tensor.storage().nbytes());
    return meta;
  });
  if (!generator_) return;
  const std::lock_guard lock(generator_->mutex());
  start_ = generator_->clone();
}

torch::jit::Stack RecordedCall::bind(InputMap materialize) const {
  torch::jit::Stack stack = arguments_;
  size_t next = 0;
  replace_tensors(stack, [&](size_t, const at::Tensor& tensor) {
    const size_t input = next++;
    return kept_[input] ? tensor : materialize(input, tensor);
  });
  return stack;
}

c10::IValue* RecordedCall::generator_argument(Arguments arguments) const {
  if (!generator_ || !generator_->device().is_cpu()) return nullptr;
  const auto index = op_.schema().argumentIndexWithName("generator");
  return index ? &arguments[*index] : nullptr;
}

std::optional<at::Generator> RecordedCall::replay(torch::jit::Stack& stack,
                                                  const std::optional<at::Generator>& start) const {
  const NoAutocast no_autocast;
  const auto restore_settings = c10::make_scope_exit([users = Settings()] { users.apply(); });
  settings_.apply();
  if (!generator_ || !start) {
    op_.callBoxed(stack);
    return std::nullopt;
  }
  if (c10::IValue* argument = generator_argument(stack)) {
    at::Generator own = start->clone();
    *argument = own;
    op_.callBoxed(stack);
    return own;
  }
  at::Generator shared = *generator_;
  const auto restore_state =
      c10::make_scope_exit([&, users = shared.get_state()] { shared.set_state(users); });
  shared.set_state(start->get_state());
  op_.callBoxed(stack);
  return shared.clone();
}

void RecordedCall::run_original(Call& call, const Next& next, int64_t salt) const {
  c10::IValue* argument = generator_argument(Arguments(call.stack).last(arguments_.size()));
  if (argument == nullptr) return next(call);
  const at::Generator own = start_->clone();
  *argument = own;
  next(call);
  const Unintercepted plain;
  at::Generator shared = *generator_;
  const std::lock_guard lock(shared.mutex());
  if (shared.get_state().equal(start_->get_state())) return shared.set_state(own.get_state());
  // Another thread has drawn the same numbers, and nothing later may draw them again.
  move_aside(shared, concat(salt));
}

}  // namespace aliquot
