#include "activations/calls.h"

#include <c10/core/GradMode.h>

#include "activations/raw_access.h"
#include "dispatch/effects.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

using Key = c10::DispatchKey;

constexpr c10::DispatchKeySet kWrapperKeys{Key::Python,
                                           Key::Functionalize,
                                           Key::ZeroTensor,
                                           Key::Batched,
                                           Key::FuncTorchBatched,
                                           Key::FuncTorchGradWrapper,
                                           Key::FuncTorchVmapMode,
                                           Key::FuncTorchDynamicLayerFrontMode};
constexpr int64_t kSmallResultDivisor = 32;

bool is_one_of(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool may_be_repeated(const OperatorCall& call) {
  const std::string& name = call.op.operator_name().name;
  // Below autograd, or with it off, the caller is often a kernel that goes on to write by itself.
  return c10::GradMode::is_enabled() && !local_keys().excluded_.has(Key::AutogradFunctionality) &&
         !call.keys.has_any(kWrapperKeys) && call.role == Role::kOrdinary &&
         name.starts_with("aten::") && !call.op.hasTag(at::Tag::inplace_view) &&
         !call.op.hasTag(at::Tag::nondeterministic_bitwise) &&
         // Those that keep their random state in a tensor, and those that change a storage.
         !is_one_of(name,
                    {"aten::_cudnn_rnn", "aten::miopen_rnn", "aten::_cudnn_init_dropout_state",
                     "aten::set_", "aten::resize_", "aten::resize_as_"});
}

bool is_overwritten(const OperatorCall& call, const at::Tensor& self) {
  return is_one_of(call.op.operator_name().name,
                   {"aten::bernoulli_", "aten::normal_", "aten::uniform_"}) &&
         self.is_non_overlapping_and_dense() && self.nbytes() == self.storage().nbytes();
}

}  // namespace

bool is_primitive(const OperatorCall& call) {
  if (call.keys.has_any(c10::autocast_dispatch_keyset)) return false;
  const c10::OperatorHandle& op = call.op;
  if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
      !op.hasKernelForDispatchKey(c10::highestPriorityBackendTypeId(call.keys)) &&
      !op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd)) {
    return false;
  }
  return !gives_view(op.schema()) && op.operator_name().name != "aten::_unsafe_view";
}

int& InsideOperator::depth() {
  thread_local int depth = 0;
  return depth;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.key_set().has_any(kWrapperKeys) &&
         !tensor.is_nested() && !tensor.is_quantized() && !tensor.is_meta() && tensor.has_storage();
}

Operands::Operands(const OperatorCall& call) : repeatable(may_be_repeated(call)) {
  const c10::FunctionSchema& schema = call.op.schema();
  const std::optional<at::Generator> generator = generator_of(call.op, call.arguments());
  of_the_model = call.binding != nullptr || generator;
  // Threads share a CPU's generator, so a call must take a copy. Attention has no dropout there.
  if (generator && generator->device().is_cpu() && !schema.argumentIndexWithName("generator")) {
    repeatable = repeatable && schema.name().find("attention") != std::string::npos;
  }
  for_each_tensor(call.arguments(), [&](size_t position, const at::Tensor& tensor) {
    if (!is_plain(tensor)) {
      repeatable = false;
      return;
    }
    Use use = Use::kRead;
    if (is_updated_statistic(schema, call.arguments(), position)) {
      use = Use::kStatistic;
    } else if (communicates(call.role) || writes_argument(schema, position)) {
      use = is_overwritten(call, tensor) && position == 0 ? Use::kOverwritten : Use::kUpdated;
      repeatable = repeatable && position == 0 && schema.returns().size() == 1;
    }
    // NumPy, another process or a raw kernel can write such a storage unseen.
    repeatable = repeatable && tensor.storage().resizable() && !is_exposed(tensor.storage());
    of_the_model = of_the_model || tensor.requires_grad();
    tensors.push_back({tensor, use});
  });
}

bool Operands::is_new(const at::Tensor& result) const {
  return is_plain(result) && std::none_of(tensors.begin(), tensors.end(), [&](const Operand& each) {
           return storage_id(each.tensor) == storage_id(result);
         });
}

bool Operands::is_worth_dropping(const at::Tensor& result) const {
  return std::none_of(tensors.begin(), tensors.end(), [&](const Operand& each) {
    return each.tensor.nbytes() > result.storage().nbytes() * kSmallResultDivisor &&
           !find_tag(each.tensor);
  });
}

}  // namespace aliquot
