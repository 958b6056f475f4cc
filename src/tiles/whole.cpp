// Operators that have no rule.
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <unordered_set>

#include "base/error.h"
#include "dispatch/out_of_memory.h"
#include "internals/storage.h"
#include "internals/tensors.h"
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

std::string described(const RuleCall& call) {
  return concat(*Session::origin(), " cannot be divided, is given a tensor of shape ",
                at::IntArrayRef(largest_shape(call.arguments)));
}

/// Copies of views of one storage would not see each other's writes.
void untile_aliases(const RuleCall& call) {
  std::unordered_set<StorageId> seen;
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    if (!is_tiled(tensor) || seen.insert(storage_id(tensor)).second) return;
    Session::workspace().require(static_cast<int64_t>(tensor.storage().nbytes()),
                                 [&] { return described(call); });
    untile(tensor);
  });
}

[[noreturn]] void refuse_undivided(const RuleCall& call, bool trains, const std::string& error) {
  bool plain = true;
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    plain = plain && (is_plain(tensor) || is_absent(tensor));
  });
  if (plain) {
    const Results metas = meta_results_of(call);
    const int64_t given = bytes_in(call.arguments);
    const int64_t bytes = given + (metas ? bytes_in(*metas) : given);
    // A smaller one has only found memory full. Backward adds the gradients of all these tensors.
    if (bytes > Session::workspace().bounds.most / 2) {
      Session::workspace().refuse(trains ? 2 * bytes : bytes,
                                  described(call) + (trains ? ", will have gradients" : ""));
    }
  }
  fail(described(call), ", and ", error);
}

}  // namespace

void run_or_refuse(Workspace& workspace, const RuleCall& call, c10::function_ref<void()> run) {
  const int64_t errors = out_of_memory_count;
  try {
    run();
  } catch (const Error& error) {
    if (out_of_memory_count == errors) throw;
    const Session session(workspace.shared_from_this(), call.op.operator_name().name);
    refuse_undivided(call, c10::GradMode::is_enabled(), error.what());
  }
}

torch::jit::Stack run_whole(const RuleCall& call) {
  Workspace& workspace = Session::workspace();
  if (call.op.schema().is_mutable()) untile_aliases(call);
  int64_t copied = 0;
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    if (is_absent(tensor)) copied += bytes_of(tensor.sizes(), tensor);
  });
  if (copied > workspace.tile_bytes) {
    ++workspace.undivided_operators;
    Results metas = meta_results_of(call);
    const int64_t bytes = copied + (metas ? bytes_in(*metas) : copied);
    std::string what = described(call);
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
  const auto make_whole = [&](size_t position, const at::Tensor& tensor) {
    if (!is_absent(tensor)) return tensor;
    const c10::Argument& argument = call.op.schema().arguments()[position];
    at::Tensor whole =
        at::empty_strided(tensor.sizes(), strides_like(tensor.sizes(), tensor), tensor.options());
    read_into(node_of(tensor), whole);
    if (argument.alias_info() != nullptr && argument.alias_info()->isWrite())
      written.emplace_back(tensor, whole);
    return whole;
  };
  run_or_refuse(workspace, call, [&] {
    replace_tensors(stack, make_whole);
    workspace.run_whole(copied, [&] { call.op.callBoxed(stack); });
  });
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
