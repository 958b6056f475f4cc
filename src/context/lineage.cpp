#include "context/lineage.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/Synchronized.h>

#include "base/error.h"
#include "graph/digest.h"
#include "graph/storage_map.h"
#include "internals/backward.h"
#include "internals/generators.h"
#include "internals/keys.h"
#include "io/checksum.h"
#include "tiles/local_tensor.h"

namespace aliquot {
namespace {

c10::Synchronized<StorageMap<uint64_t>>& lineages() {
  // Never destroyed, as operators still run at exit.
  static auto* all = new c10::Synchronized<StorageMap<uint64_t>>;
  return *all;
}

bool is_unshared_and_tiled(const at::Tensor& tensor) {
  return is_tiled(tensor) && !tiles::context_of(tensor);
}

uint64_t lineage_of(const at::Tensor& tiled) {
  const uint64_t made = lineages().withLock([&](StorageMap<uint64_t>& all) {
    const uint64_t* found = all.lookup(tiled);
    return found != nullptr ? *found : 0;
  });
  return checksum(concat(made, tiled.sizes(), tiled.strides(), tiled.storage_offset()));
}

/// What an accelerator has computed for the model may differ among the ranks by rounding.
bool has_exact_elements(const Operand& operand) {
  const at::Tensor& tensor = operand.tensor;
  if (!is_plain(tensor) || operand.tag || operand.usage > Usage::kUpdate) return false;
  return tensor.is_cpu() || !tensor.is_floating_point() ||
         !(tensor.requires_grad() || in_backward());
}

}  // namespace

void run_noting_lineage(Call& call, const Next& next) {
  // The call takes its arguments from the stack.
  const std::vector<Operand> operands(call.operands().begin(), call.operands().end());
  std::string scalars = name_and_scalars(call);
  for (const c10::IValue& argument : call.arguments()) {
    if (!argument.isGenerator() || !argument.toGenerator().defined()) continue;
    const Unintercepted plain;
    scalars += concat(digest_of_all({argument.toGenerator().get_state()}));
  }
  next.opaque(call);
  TensorList tiled;
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (is_unshared_and_tiled(result)) tiled.push_back(result);
  });
  if (tiled.empty()) return;
  const Unintercepted plain;
  DigestSum sum;
  uint64_t place = 0;
  sum.add(checksum(scalars + (call.info.is_random ? random_states(tiled[0].device()) : "")),
          ++place);
  for (const Operand& operand : operands) {
    if (is_tiled(operand.tensor)) {
      sum.add(lineage_of(operand.tensor), ++place);
    } else if (has_exact_elements(operand)) {
      sum.add(digest_of(operand.tensor), ++place);
    }
  }
  const uint64_t hash = sum.take();
  lineages().withLock([&](StorageMap<uint64_t>& all) {
    std::erase_if(all, [](const auto& entry) { return entry.first.expired(); });
    for (const at::Tensor& result : tiled) all.add(result.storage()) = hash;
  });
}

std::vector<at::Tensor> lineage_of_operands(const Call& call) {
  TensorList hashes;
  for (const Operand& operand : call.operands()) {
    if (!is_unshared_and_tiled(operand.tensor)) continue;
    const Unintercepted plain;
    hashes.push_back(
        at::scalar_tensor(static_cast<int64_t>(lineage_of(operand.tensor) >> 1), at::kLong));
  }
  return hashes;
}

}  // namespace aliquot
