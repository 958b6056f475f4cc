#pragma once

#include <c10/util/SmallVector.h>

#include "dispatch/operators.h"
#include "internals/arguments.h"
#include "internals/storage.h"

namespace aliquot {

/// What a call does to the data of one of its tensors. All values after kRead are writes.
enum class Usage : uint8_t {
  /// The result may be a view of it. A copy instead, as by `reshape`, is a call of its own.
  kView,
  kRead,
  /// Running statistics are updated, and no result depends on that.
  kStatistic,
  /// Read and written. All that torch.distributed is given counts as that.
  kUpdate,
  /// All of its storage is written, and none is read.
  kOverwrite,
};

/// A defined tensor among a call's arguments, or in a list among them.
struct Operand {
  at::Tensor tensor;
  /// Of the argument in the schema.
  size_t position = 0;
  Usage usage = Usage::kRead;
  /// Set if it lies in a prepared parameter or in its placeholder gradient.
  std::optional<Tag> tag;

  bool is_written() const { return usage > Usage::kRead; }
};

/// One call of an operator, on its way down the stack of layers. `stack` ends with its arguments
/// until it has run, and then with its results.
class Call {
 public:
  /// A parameter of a prepared model. The pointer is only to be compared.
  struct Weight {
    const ShardedParams* params = nullptr;
    int parameter = -1;

    /// Its index if it is a parameter of `model`, or else -1.
    int index_in(const ShardedParams* model) const { return params == model ? parameter : -1; }
  };

  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);

  /// Like "aten::addmm".
  const std::string& name() const { return op.operator_name().name; }
  ConstArguments arguments() const { return Arguments(stack).last(info.argument_count); }
  Arguments results() const { return Arguments(stack).last(info.result_count); }

  /// The tensors among the arguments. They are found once, which must be before the operator runs,
  /// and again only if a layer rewrites the arguments.
  std::span<const Operand> operands() const;
  /// Whether any operand's storage has a descriptor. Quicker than `operands`.
  bool has_descriptors() const;
  /// The first prepared parameter whose data it uses, if any.
  Weight first_weight() const;
  /// The generator that it draws from, if it is random.
  std::optional<at::Generator> generator() const;

  /// Whether it computes by itself: it is no view, and does not hand on to autocast or to operators
  /// that autograd sees in its place. Its dtypes are then final.
  bool is_primitive() const;
  /// Whether only torch's own kernels will run for it, which reach no tensors but its operands.
  /// False for a custom operator, and where `runs_only_torch` is.
  bool is_self_contained() const { return self_contained_; }

  /// Whether a kernel that reads tiles could stand in for its own.
  bool can_be_tiled() const;

  /// The arguments, for a layer to change. Spans from `operands` are then invalid.
  Arguments rewrite();
  /// Replaces each operand with the tensor `change(operand)`.
  template <class Change>
  void replace_operands(const Change& change) {
    const Operand* operand = operands().data();
    replace_tensors(Arguments(stack).last(info.argument_count),
                    [&](size_t, const at::Tensor&) -> at::Tensor { return change(*operand++); });
    rewrite();
  }
  /// For a layer that does not pass the call on: `results` take the arguments' place.
  void finish(torch::jit::Stack results);

  const c10::OperatorHandle& op;
  const OperatorInfo info;
  /// The dispatch keys that torch has yet to run for it.
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;

 private:
  mutable c10::SmallVector<Operand, 4> operands_;
  mutable bool surveyed_ = false;
  const bool self_contained_;
};

/// False if a call with these keys may run a subclass's, a mode's or a saved-tensor hook's code, or
/// reach the tensors inside a sparse or nested one, or a forward-mode tangent.
bool runs_only_torch(c10::DispatchKeySet keys);

/// Whether its storage is all there is to it: it is not sparse, nested, meta, tiled or a subclass.
bool is_plain(const at::Tensor& tensor);

}  // namespace aliquot
