#include "dispatch/call.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>

#include "internals/backward.h"
#include "internals/keys.h"

namespace aliquot {
namespace {

/// Those of tensors that hold other tensors, which may be views of a weight.
constexpr c10::DispatchKeySet kContainerKeys{c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr,
                                             c10::DispatchKey::NestedTensor};

/// Spares programs without forward-mode AD the lock of `in_dual_level` at every operator.
std::atomic<bool> made_dual = false;

bool updates_statistics(const Call& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const auto training = schema.argumentIndexWithName("training");
  const auto flag = training ? training : schema.argumentIndexWithName("use_input_stats");
  if (!flag) return schema.name().find("_stats") != std::string::npos;
  return call.arguments()[*flag].isBool() && call.arguments()[*flag].toBool();
}

Usage usage_of(const Call& call, size_t position, const at::Tensor& tensor) {
  const c10::Argument& argument = call.op.schema().arguments()[position];
  const c10::AliasInfo* alias = argument.alias_info();
  if (call.info.has_statistics && argument.name().starts_with("running_") &&
      updates_statistics(call)) {
    return Usage::kStatistic;
  }
  if (alias == nullptr) return call.info.communicates() ? Usage::kUpdate : Usage::kRead;
  if (!alias->isWrite()) return Usage::kView;
  const bool all = call.info.overwrites_self && position == 0 && is_plain(tensor) &&
                   tensor.is_non_overlapping_and_dense() &&
                   tensor.nbytes() == tensor.storage().nbytes();
  return all ? Usage::kOverwrite : Usage::kUpdate;
}

}  // namespace

Call::Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack)
    : op(op),
      info(info_of(op)),
      keys(keys),
      stack(stack),
      self_contained_(info.is_aten && !info.makes_dual && runs_only_torch(keys)) {
  if (info.makes_dual) made_dual = true;
}

std::span<const Operand> Call::operands() const {
  if (!std::exchange(surveyed_, true)) {
    for_each_tensor(arguments(), [&](size_t position, const at::Tensor& tensor) {
      operands_.push_back({tensor, position, usage_of(*this, position, tensor), find_tag(tensor)});
    });
  }
  return {operands_.data(), operands_.size()};
}

bool Call::has_descriptors() const {
  bool found = false;
  for_each_tensor(arguments(), [&](size_t, const at::Tensor& tensor) {
    found = found || has_descriptor(tensor);
  });
  return found;
}

Call::Weight Call::first_weight() const {
  for (const auto& [tensor, position, usage, tag] : operands()) {
    if (!info.reads_data() || usage == Usage::kView || !tag || tag->gradient) continue;
    if (const auto params = tag->owner.lock()) return {params.get(), tag->parameter};
  }
  return {};
}

std::optional<at::Generator> Call::generator() const {
  if (!info.is_random) return std::nullopt;
  std::optional<at::Device> device;
  for (const c10::IValue& argument : arguments()) {
    if (argument.isGenerator()) return argument.toGenerator();
    if (argument.isDevice()) device = argument.toDevice();
    if (argument.isTensor() && !device && argument.toTensor().defined())
      device = argument.toTensor().device();
  }
  if (device && device->is_meta()) return std::nullopt;
  return at::globalContext().defaultGenerator(device.value_or(at::kCPU));
}

bool Call::is_primitive() const {
  if (info.is_view || keys.has_any(c10::autocast_dispatch_keyset)) return false;
  if (!info.is_composite) return name() != "aten::_unsafe_view";
  return op.hasKernelForDispatchKey(c10::highestPriorityBackendTypeId(keys)) ||
         op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

bool Call::can_be_tiled() const {
  return info.is_aten && !info.stateful && std::ranges::all_of(operands(), [](const Operand& each) {
           return is_plain(each.tensor) || is_tiled(each.tensor);
         });
}

Arguments Call::rewrite() {
  operands_.clear();
  surveyed_ = false;
  return Arguments(stack).last(info.argument_count);
}

void Call::finish(torch::jit::Stack results) {
  torch::jit::drop(stack, info.argument_count);
  std::ranges::move(results, std::back_inserter(stack));
}

bool runs_only_torch(c10::DispatchKeySet keys) {
  return !keys.has_any(kWrapperKeys | kContainerKeys) && !(made_dual && in_dual_level()) &&
         at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.key_set().has_any(kWrapperKeys) &&
         !tensor.is_nested() && !tensor.is_quantized() && !tensor.is_meta() &&
         tensor.has_storage() && !is_tiled(tensor);
}

}  // namespace aliquot
