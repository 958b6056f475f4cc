// Sharding rules: how operators run on local shards. An operator that has no rule, or whose rule
// declines, all-gathers its operands.
#pragma once

#include "graph/operands.h"
#include "tensor/sharded_tensor.h"

namespace aliquot {

/// A call that has a sharded operand, while a rule turns its arguments into local ones.
class SplitCall {
 public:
  explicit SplitCall(Call& call)
      : call_(call), arguments_(call.arguments().begin(), call.arguments().end()) {}

  const Call& original() const { return call_; }
  /// The operator's name without "aten::".
  std::string_view name() const {
    return std::string_view(call_.name()).substr(std::size("aten::") - 1);
  }
  const c10::IValue& given(size_t position) const { return call_.arguments()[position]; }
  /// The original argument at `position`; undefined for None.
  at::Tensor tensor(size_t position) const {
    return given(position).isTensor() ? given(position).toTensor() : at::Tensor();
  }
  /// The original argument called `name`; None if the operator has no such argument.
  const c10::IValue& given(std::string_view name) const { return named_argument(call_, name); }
  void set(size_t position, c10::IValue value) { arguments_[position] = std::move(value); }

  /// How `tensor` is sharded; nothing if it is replicated, or would have to be all-gathered. The
  /// first sharded tensor that is asked about decides the group.
  std::optional<Split> split_of(const at::Tensor& tensor);
  TensorParallelGroup& tp_group() const { return *tp_group_; }

  /// Redistributes `tensor` to `split`, whose dimension is one of `tensor`'s, or negative to
  /// replicate it. Collective if that needs an all-gather. Undefined if the sizes do not match.
  at::Tensor fit(const at::Tensor& tensor, const Split& split);
  /// Redistributes the argument at `position` to `split`. False if the sizes do not match.
  [[nodiscard]] bool fit(size_t position, const Split& split);

  /// Runs the operator on the arguments as they now are.
  torch::jit::Stack run_boxed() const;
  /// Runs an operator whose result is one tensor.
  at::Tensor run() const { return run_boxed().front().toTensor(); }
  /// Wraps a local result as a sharded tensor, like `DTensor.from_local`; contiguous by default.
  at::Tensor from_local(const at::Tensor& local, const Split& split,
                        const std::optional<DimOrder>& order = std::nullopt) const;
  /// Gives the program its results. Always true, for a rule to return.
  bool finish(torch::jit::Stack results) const;

 private:
  Call& call_;
  torch::jit::Stack arguments_;
  std::shared_ptr<TensorParallelGroup> tp_group_;
};

/// Like `DTensor.full_tensor`, and collective if `tensor` is sharded. An activation is all-gathered
/// in place, and a weight into a copy.
at::Tensor whole_of(const at::Tensor& tensor);

/// Runs a call on shards. False if it declines, having changed nothing that the program can see.
using SplitRule = bool (*)(SplitCall& call);

bool split_matmul(SplitCall& call);
bool split_attention(SplitCall& call);

bool split_embedding(SplitCall& call);
bool split_renorm(SplitCall& call);
bool split_cross_entropy(SplitCall& call);

bool split_pointwise(SplitCall& call);
bool split_native_dropout(SplitCall& call);
/// The rule for operators that work along the dimensions in their argument `dim`.
bool split_along(SplitCall& call);
bool split_norm(SplitCall& call);
bool split_concatenation(SplitCall& call);

}  // namespace aliquot
