#include "tensor/split_weights.h"

#include <map>

#include "base/error.h"
#include "internals/nodes.h"
#include "internals/tensors.h"
#include "params/writes.h"

namespace aliquot {
namespace {

/// An all-gathered copy of a weight for an operator to write. Where there is a master weight it is
/// fp32, so that what is written is not rounded on its way there.
struct FullWriteBuffer {
  SplitWeight weight;
  at::Tensor memory;
  bool widened;

  FullWriteBuffer(SplitWeight original, const at::Tensor& view) : weight(std::move(original)) {
    weight.sharded.local = weight.sharded.local.detach();
    memory = weight.sharded.collect();
    widened = weight.params->traits().mixed && view.dtype() == memory.dtype() &&
              at::isReducedFloatingType(memory.scalar_type());
    if (widened) memory = memory.to(at::kFloat);
  }

  at::Tensor view_like(const at::Tensor& view) const {
    return widened ? restride(memory, geometry_of(view)) : on_storage(view, memory.storage());
  }

  void write_back() const {
    const at::NoGradGuard no_grad;
    const auto& [tp_group, whole, split, local] = weight.sharded;
    const at::Tensor part = tp_group->take(restride(memory.detach(), whole), split);
    if (widened) {
      // Elements that were left alone keep the bits that only their master weights have.
      const at::Tensor changed = part != local;
      local.masked_scatter_(changed, part.masked_select(changed));
    } else {
      local.copy_(part);
    }
    weight.note_write();
  }
};

}  // namespace

std::optional<SplitWeight> SplitWeight::find(const at::Tensor& view) {
  const std::optional<Tag> tag = find_tag(view);
  if (!tag || !tag->non_local || tag->gradient) return std::nullopt;
  std::shared_ptr<ShardedParams> params = tag->owner.lock();
  std::shared_ptr<TensorParallelGroup> tp_group = params ? params->tp_group.lock() : nullptr;
  const Split* split = tp_group ? tp_group->split_of(tag->parameter) : nullptr;
  if (split == nullptr || split->is_whole()) return std::nullopt;

  const at::Tensor& user = params->weights().user_tensor(tag->parameter);
  at::Tensor local = params->weights().tensor(tag->parameter);
  if (local.requires_grad() != user.requires_grad()) local.set_requires_grad(user.requires_grad());
  if (!view.requires_grad()) local = without_history(local);
  const Geometry whole = geometry_of(params->weights().user_meta(tag->parameter));
  return SplitWeight{
      std::move(params), tag->parameter, {std::move(tp_group), whole, *split, std::move(local)}};
}

bool SplitWeight::can_bypass(const at::Tensor& view) const {
  if (!is_recorded(view)) return true;
  const at::Tensor& user = params->weights().user_tensor(parameter);
  if (has_gradient_hooks(user)) return false;
  if (view.is_same(user)) return true;
  const NodePtr end = behind_views(view);
  return end && end == try_get_grad_accumulator(user);
}

at::Tensor SplitWeight::gather(const at::Tensor& view) const {
  at::Tensor whole = on_storage(view, sharded.collect().storage());
  const auto identity = [](TensorParallelGroup&, auto& gradient) { return gradient; };
  if (is_recorded(view))
    give_history(whole, sharded.tp_group->node_before("WholeWeightBackward", view, identity));
  return whole;
}

void SplitWeight::note_write() const {
  increment_version(params->weights().user_tensor(parameter));
}

void run_with_whole_weights(Call& call) {
  if (split_foreach(call)) return;
  std::map<std::pair<ShardedParams*, int>, FullWriteBuffer> buffers;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  bool widened = false;
  call.replace_operands([&](const Operand& operand) {
    const at::Tensor& tensor = operand.tensor;
    const std::optional<SplitWeight> weight = SplitWeight::find(tensor);
    if (!weight) return tensor;
    if (call.info.communicates()) {
      fail("parameter '", weight->params->weights().name(weight->parameter),
           "' is split among the tensor-parallel ranks, so torch.distributed cannot send or fill "
           "it; give it a clone, or do this inside `with aliquot.gathered(model):`");
    }
    if (operand.usage < Usage::kUpdate) return weight->gather(tensor);
    if (call.info.stateful) fail(weight->params->weights().refusal(weight->parameter));
    TORCH_CHECK(!is_recorded(tensor),
                "a leaf Variable that requires grad is being used in an in-place operation.");
    const std::pair key(weight->params.get(), weight->parameter);
    const FullWriteBuffer& buffer = buffers.try_emplace(key, *weight, tensor).first->second;
    widened = widened || buffer.widened;
    return written.emplace_back(tensor, buffer.view_like(tensor)).second;
  });
  if (widened) {
    call.replace_operands([&](const Operand& operand) {
      const at::Tensor& tensor = operand.tensor;
      const bool half =
          operand.usage < Usage::kUpdate && at::isReducedFloatingType(tensor.scalar_type());
      return half ? tensor.to(at::kFloat) : tensor;
    });
  }
  call.op.callBoxed(call.stack);
  for (const auto& [key, buffer] : buffers) buffer.write_back();
  restore_originals(call.results(), written);
}

}  // namespace aliquot
