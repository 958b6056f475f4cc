#include "plan/meta_results.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include <sstream>

#include "internals/tensors.h"

namespace aliquot {
namespace {

/// For a Transformer's operators whose meta kernels torch has only in Python. Empty for others.
torch::jit::Stack known_results(const std::string& name, const torch::jit::Stack& given) {
  const auto tensor = [&](size_t i) { return given[i].toTensor(); };
  const auto like = [&](size_t i) {
    return given[i].isTensor() && tensor(i).defined() ? tensor(i).new_empty(tensor(i).sizes())
                                                      : at::Tensor();
  };
  if (name == "aten::embedding") {
    std::vector<int64_t> sizes = tensor(1).sizes().vec();
    sizes.push_back(tensor(0).size(1));
    return {tensor(0).new_empty(sizes)};
  }
  if (name == "aten::embedding_dense_backward")
    return {tensor(0).new_empty({given[2].toInt(), tensor(0).size(-1)})};
  if (name == "aten::native_layer_norm") {
    std::vector<int64_t> sizes = tensor(0).sizes().vec();
    const auto normalised = std::min(sizes.size(), given[1].toListRef().size());
    std::fill_n(sizes.rbegin(), normalised, 1);
    return {like(0), tensor(0).new_empty(sizes), tensor(0).new_empty(sizes)};
  }
  if (name == "aten::native_layer_norm_backward") {
    const auto wanted = given[7].toListRef();
    return {wanted[0].toBool() ? like(1) : at::Tensor(),
            wanted[1].toBool() ? like(5) : at::Tensor(),
            wanted[2].toBool() ? like(6) : at::Tensor()};
  }
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") {
    const at::Tensor query = tensor(0);
    return {at::empty_like(query), query.new_empty(query.sizes().slice(0, 3), at::kFloat)};
  }
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu_backward")
    return {at::empty_like(tensor(1)), at::empty_like(tensor(2)), at::empty_like(tensor(3))};
  return {};
}

}  // namespace

std::string signature_of(const c10::OperatorHandle& op, Arguments arguments) {
  std::ostringstream text;
  text << op.operator_name();
  for (const c10::IValue& argument : arguments) {
    text << ';';
    for (const c10::IValue& item :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (!item.isTensor()) {
        text << item << ',';
      } else if (const at::Tensor& tensor = item.toTensor(); tensor.defined()) {
        text << tensor.scalar_type() << tensor.sizes() << tensor.strides()
             << is_wrapped_number(tensor);
      }
    }
  }
  return text.str();
}

void set_devices(const c10::FunctionSchema& schema, Arguments arguments, at::Device device) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    if (arguments[i].isDevice() || (name == "device" && arguments[i].isNone()))
      arguments[i] = device;
    if (name == "pin_memory" && arguments[i].isBool()) arguments[i] = false;
  }
}

at::Tensor meta_of(const at::Tensor& tensor) {
  // A number that stands as a tensor has no say in the type of the result.
  if (is_wrapped_number(tensor)) return tensor;
  return at::empty_strided(tensor.sizes(), tensor.strides(),
                           at::TensorOptions(tensor.scalar_type()).device(at::kMeta));
}

torch::jit::Stack meta_results(const c10::OperatorHandle& op, Arguments arguments) {
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  replace_tensors(stack, [](size_t, const at::Tensor& tensor) { return meta_of(tensor); });
  set_devices(op.schema(), stack, at::kMeta);
  if (op.operator_name().overload_name.empty()) {
    torch::jit::Stack known = known_results(op.operator_name().name, stack);
    if (!known.empty()) return known;
  }
  op.callBoxed(stack);
  return stack;
}

}  // namespace aliquot
