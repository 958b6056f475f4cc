#pragma once

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/FunctionRef.h>

#include "dispatch/layer.h"

namespace aliquot {

/// An operator call that can be replayed with the same result. It keeps the arguments without their
/// data, the generator's state, and the global settings that choose a kernel or a dtype.
///
/// An *input* is a defined tensor among the arguments, numbered in `for_each_tensor`'s order.
class RecordedCall {
 public:
  using InputMap = c10::function_ref<at::Tensor(size_t input, const at::Tensor& tensor)>;

  /// Call it before the operator runs. `generator` is the one that the operator draws from.
  /// `constant`, if given, returns a tensor to keep in an input's place, or an undefined one.
  /// Python scalars are always kept. Of any other input only a meta tensor is.
  RecordedCall(const Call& call, std::optional<at::Generator> generator,
               InputMap constant = nullptr);

  const std::string& name() const { return op_.operator_name().name; }
  /// A copy of the generator from before the call.
  const std::optional<at::Generator>& start() const { return start_; }

  /// The arguments, with `materialize(input, meta)` for each input that was not kept. The storage
  /// of `meta` has the original's size and no memory.
  torch::jit::Stack bind(InputMap materialize) const;

  /// Runs the operator on `stack`, without autocast and in the caller's autograd mode. It draws
  /// from a copy of `start`, which is returned; the user's generator is left as it was.
  std::optional<at::Generator> replay(torch::jit::Stack& stack,
                                      const std::optional<at::Generator>& start) const;

  /// Runs the original `call` so that it draws what a replay from `start()` will, even if another
  /// thread uses the CPU's generator meanwhile. `salt` is unique to the call.
  void run_original(Call& call, const Next& next, int64_t salt) const;

 private:
  /// By default, the current ones.
  struct Settings {
    caffe2::TypeMeta default_dtype = c10::get_default_dtype();
    bool mkldnn = at::globalContext().userEnabledMkldnn();
    bool cudnn = at::globalContext().userEnabledCuDNN();

    void apply() const;
  };

  /// Null unless the operator can be passed a CPU generator.
  c10::IValue* generator_argument(Arguments arguments) const;

  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  /// By input.
  std::vector<bool> kept_;
  Settings settings_;
  std::optional<at::Generator> generator_;
  std::optional<at::Generator> start_;
};

}  // namespace aliquot
