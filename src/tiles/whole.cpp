// Operators that have no rule.
#include <ATen/ops/empty_strided.h>

#include "base/error.h"
#include "internals/storage.h"
#include "tiles/leaf.h"
#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/stored.h"

namespace aliquot::tiles {
namespace {

/// The results as meta tensors; empty if they depend on the data, or torch cannot tell.
Results meta_results_of(const RuleCall& call) {
  torch::jit::Stack stack(call.arguments.begin(), call.arguments.end());
  replace_tensors(stack, [](size_t, const at::Tensor& tensor) {
    if (is_wrapped_number(tensor)) return tensor;
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
  });
  if (!call.op.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta) ||
      call.op.hasTag(at::Tag::dynamic_output_shape) ||
      call.op.hasTag(at::Tag::data_dependent_output) ||
      call.op.hasTag(at::Tag::nondeterministic_seeded) || call.op.schema().is_mutable()) {
    return std::nullopt;
  }
  try {
    call.op.callBoxed(stack);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  return stack;
}

bool is_absent(const at::Tensor& tensor) {
  return is_tiled(tensor) || owner_if_tiled(tensor);
}

int64_t bytes_in(ConstArguments values) {
  int64_t bytes = 0;
  for_each_tensor(values,
                  [&](size_t, const at::Tensor& each) { bytes += bytes_of(each.sizes(), each); });
  return bytes;
}

}  // namespace

torch::jit::Stack run_whole(const RuleCall& call) {
  Workspace& workspace = Session::workspace();
  int64_t copied = 0;
  at::Tensor largest;
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    if (is_absent(tensor)) copied += bytes_of(tensor.sizes(), tensor);
    if (!largest.defined() || tensor.numel() > largest.numel()) largest = tensor;
  });
  if (copied > workspace.tile_bytes) {
    ++workspace.undivided_operators;
    Results metas = meta_results_of(call);
    const int64_t bytes = copied + (metas ? bytes_in(*metas) : copied);
    std::string what = concat(*Session::origin(), " cannot be divided, is given a tensor of shape ",
                              largest.sizes());
    // A kernel's scratch space is not known until it has run; most take no more than this again.
    if (metas && workspace.skips(2 * bytes, what)) {
      replace_tensors(*metas, [&](size_t, const at::Tensor& meta) {
        return tensor_of(constant(meta.sizes(), meta.options().device(workspace.device), 0),
                         strides_like(meta.sizes(), meta));
      });
      return *metas;
    }
    workspace.require(bytes, [&] { return what; });
    workspace.make_room(bytes);
  }

  torch::jit::Stack stack(call.arguments.begin(), call.arguments.end());
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  replace_tensors(stack, [&](size_t position, const at::Tensor& tensor) {
    if (!is_absent(tensor)) return tensor;
    const c10::Argument& argument = call.op.schema().arguments()[position];
    at::Tensor whole =
        at::empty_strided(tensor.sizes(), strides_like(tensor.sizes(), tensor), tensor.options());
    read_into(node_of(tensor), whole);
    if (argument.alias_info() != nullptr && argument.alias_info()->isWrite())
      written.emplace_back(tensor, whole);
    return whole;
  });
  call.op.callBoxed(stack);
  for (const auto& [tensor, whole] : written) {
    if (tensor.sizes() != whole.sizes()) fail(*Session::origin(), " cannot resize a tiled tensor");
    assign(tensor, snapshot(fixed(whole)));
  }
  restore_originals(stack, written);
  if (copied <= workspace.tile_bytes || call.op.schema().is_mutable()) return stack;
  replace_tensors(stack, [&](size_t, const at::Tensor& result) {
    const bool large = result.layout() == at::kStrided && result.is_non_overlapping_and_dense() &&
                       result.device() == workspace.device && !result.is_quantized() &&
                       bytes_of(result.sizes(), result) > workspace.tile_bytes;
    return large ? tensor_of(snapshot(fixed(result)), result.strides()) : result;
  });
  return stack;
}

}  // namespace aliquot::tiles
