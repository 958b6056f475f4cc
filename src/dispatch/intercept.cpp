// Registers the stack of layers with torch's dispatcher.
//
// Boxing an operator's arguments for the stack costs about as much as a small kernel. So the most
// common operators have typed kernels, which go straight to torch if all layers ignore the call.
#include <ATen/MethodOperators.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/gelu_backward_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/silu_backward_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/slice_backward_ops.h>
#include <torch/library.h>

#include "dispatch/layer.h"
#include "dispatch/out_of_memory.h"
#include "internals/keys.h"

namespace aliquot {
namespace {

/// What a layer's Interest depends on, found from typed arguments.
struct ArgumentTraits {
  template <class Other>
  void add(const Other& /*unused*/) {}
  void add(const at::ITensorListRef& tensors) {
    for (const at::Tensor& tensor : tensors) add(tensor);
  }
  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    descriptor = descriptor || has_descriptor(tensor);
    mixed = mixed || tensor.scalar_type() != dtype.value_or(tensor.scalar_type());
    dtype = tensor.scalar_type();
  }

  bool descriptor = false;
  bool mixed = false;
  std::optional<at::ScalarType> dtype;
};

template <class Operator, class Schema = typename Operator::schema>
struct FastPath;

/// Only for an operator that writes nothing.
template <class Operator, class... Parameters>
struct FastPath<Operator, at::Tensor(Parameters...)> {
  static at::Tensor run(c10::DispatchKeySet keys, Parameters... arguments) {
    static const c10::OperatorHandle kHandle =
        c10::Dispatcher::singleton().findSchemaOrThrow(Operator::name, Operator::overload_name);
    // A composite view, such as `reshape`, may go on to copy.
    static const bool kReads = !info_of(kHandle).is_view || info_of(kHandle).is_composite;
    ArgumentTraits traits;
    if (kReads) (traits.add(arguments), ...);
    const bool may_cast = traits.mixed || keys.has_any(c10::autocast_dispatch_keyset);
    if (traits.descriptor || !runs_only_torch(keys) ||
        !all_layers_below(may_cast ? Interest::kMixedDtypes : Interest::kAllCalls)) {
      torch::jit::Stack stack;
      stack.reserve(sizeof...(arguments));
      torch::jit::push(stack, arguments...);
      run_layers(kHandle, keys, &stack);
      return std::move(stack.back()).toTensor();
    }
    const WithoutInterceptKey unboxed;
    return counting_out_of_memory(
        [&] { return Operator::redispatch(keys & kBelowInterceptKey, arguments...); });
  }
};

template <class... Operators>
void register_fast_paths(torch::Library& library) {
  (library.impl(c10::toString(c10::OperatorName(Operators::name, Operators::overload_name)).c_str(),
                TORCH_FN(FastPath<Operators>::run)),
   ...);
}

/// The libraries are never destroyed, which would deregister their kernels.
torch::Library* register_kernels() {
  const auto new_library = [](const char* name_space) {
    return new torch::Library(torch::Library::IMPL, name_space, kInterceptKey, __FILE__, __LINE__);
  };
  torch::Library* library = new_library("_");
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&run_layers>());
  namespace ops = at::_ops;
  register_fast_paths<ops::add_Tensor, ops::sub_Tensor, ops::mul_Tensor, ops::mul_Scalar,
                      ops::div_Tensor, ops::div_Scalar, ops::neg, ops::pow_Tensor_Scalar,
                      ops::rsqrt, ops::silu, ops::silu_backward, ops::gelu, ops::gelu_backward,
                      ops::sum_dim_IntList, ops::mean_dim, ops::mm, ops::bmm, ops::cat,
                      ops::to_dtype, ops::contiguous, ops::detach, ops::view, ops::reshape,
                      ops::expand, ops::t, ops::transpose_int, ops::unsqueeze, ops::narrow,
                      ops::slice_Tensor, ops::slice_backward>(*new_library("aten"));
  return library;
}

}  // namespace

void intercept_this_thread() {
  [[maybe_unused]] static const torch::Library* const kLibrary = register_kernels();
  include_intercept_key();
}

}  // namespace aliquot
