// How operators run on parts. One that has no rule, or whose rule declines, gathers its operands.
#pragma once

#include "tensor/scattered.h"

namespace aliquot {

/// A call that has a split operand, while a rule turns its arguments into this rank's.
class SplitCall {
 public:
  explicit SplitCall(Call& call);

  const Call& original() const { return call_; }
  /// Without "aten::".
  std::string_view name() const;
  const c10::IValue& given(size_t position) const { return call_.arguments()[position]; }
  /// Undefined for None.
  at::Tensor tensor(size_t position) const;
  /// None if the operator has no such argument.
  c10::IValue given(std::string_view name) const;
  void set(size_t position, c10::IValue value) { arguments_[position] = std::move(value); }

  /// Nothing if `tensor` is whole, or would have to be gathered. The first that is found decides
  /// the team.
  std::optional<Split> split_of(const at::Tensor& tensor);
  Team& team() const { return *team_; }

  /// What stands for `tensor` in an operator whose work is divided by `split`, which is along a
  /// dimension of `tensor`, or a negative one if it has none. Slices, gathers or shares it as need
  /// be. Undefined if its size does not match.
  at::Tensor fit(const at::Tensor& tensor, const Split& split);
  /// The same for an argument, in place. False if its size does not match.
  [[nodiscard]] bool fit(size_t position, const Split& split);

  /// Runs the operator on the arguments as they now are.
  torch::jit::Stack run() const;
  /// The facade of a result. It is contiguous unless there is an `order`.
  at::Tensor present(const at::Tensor& local, const Split& split,
                     const std::optional<DimOrder>& order = std::nullopt) const;
  /// Gives the program its results, and is true.
  bool finish(torch::jit::Stack results) const;

 private:
  Call& call_;
  torch::jit::Stack arguments_;
  std::shared_ptr<Team> team_;
};

/// Collective if it is split. The tensor itself, made whole, or a whole copy of a weight.
at::Tensor whole_of(const at::Tensor& tensor);

/// False if it declines, having changed nothing that the program can see.
using SplitRule = bool (*)(SplitCall& call);

bool split_product(SplitCall& call);
bool split_attention(SplitCall& call);

bool split_embedding(SplitCall& call);
bool split_renorm(SplitCall& call);
bool split_cross_entropy(SplitCall& call);

bool split_pointwise(SplitCall& call);
bool split_native_dropout(SplitCall& call);
/// Those that work along the dimensions in their argument `dim`.
bool split_along(SplitCall& call);
bool split_norm(SplitCall& call);
bool split_concatenation(SplitCall& call);

}  // namespace aliquot
