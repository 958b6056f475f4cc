#include "graph/operands.h"

#include <c10/core/GradMode.h>

#include "internals/keys.h"
#include "internals/raw_access.h"

namespace aliquot {
namespace {

constexpr int64_t kSmallResultDivisor = 32;

bool may_be_repeated(const Call& call) {
  // Below autograd, or with it off, the caller is often a kernel that goes on to write by itself.
  return c10::GradMode::is_enabled() &&
         !local_keys().excluded_.has(c10::DispatchKey::AutogradFunctionality) &&
         !call.keys.has_any(kWrapperKeys) && call.info.role == Role::kOrdinary &&
         call.info.is_aten && !call.info.stateful && !call.op.hasTag(at::Tag::inplace_view) &&
         !call.op.hasTag(at::Tag::nondeterministic_bitwise);
}

}  // namespace

Operands::Operands(const Call& call) : repeatable(may_be_repeated(call)) {
  const c10::FunctionSchema& schema = call.op.schema();
  const std::optional<at::Generator> generator = call.generator();
  of_the_model = call.first_weight().params != nullptr || generator;
  // Threads share a CPU's generator, so a call must take a copy. Attention has no dropout there.
  if (generator && generator->device().is_cpu() && !schema.argumentIndexWithName("generator"))
    repeatable = repeatable && schema.name().find("attention") != std::string::npos;
  for (Operand operand : call.operands()) {
    const at::Tensor& tensor = operand.tensor;
    if (!is_plain(tensor)) {
      repeatable = false;
      continue;
    }
    // A tensor that is filled or copied to may be a buffer that a raw kernel goes on to write.
    if (operand.usage == Usage::kOverwrite && !generator) operand.usage = Usage::kUpdate;
    if (operand.usage == Usage::kView) operand.usage = Usage::kRead;
    if (operand.usage >= Usage::kUpdate)
      repeatable = repeatable && operand.position == 0 && call.info.result_count == 1;
    // NumPy, another process or a raw kernel can write such a storage unseen.
    repeatable = repeatable && tensor.storage().resizable() && !is_exposed(tensor.storage());
    of_the_model = of_the_model || tensor.requires_grad();
    tensors.push_back(std::move(operand));
  }
}

bool Operands::is_new(const at::Tensor& result) const {
  return is_plain(result) && std::ranges::none_of(tensors, [&](const Operand& each) {
           return storage_id(each.tensor) == storage_id(result);
         });
}

bool Operands::is_worth_dropping(const at::Tensor& result) const {
  return std::ranges::none_of(tensors, [&](const Operand& each) {
    return each.tensor.nbytes() > result.storage().nbytes() * kSmallResultDivisor && !each.tag;
  });
}

const c10::IValue& named_argument(const Call& call, std::string_view name) {
  static const c10::IValue kNone;
  const std::optional<int> position = call.op.schema().argumentIndexWithName(name);
  return position ? call.arguments()[*position] : kNone;
}

}  // namespace aliquot
