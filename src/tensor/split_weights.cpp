#include "tensor/split_weights.h"

#include <map>

#include "base/error.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

struct TensorParallelGroups {
  std::mutex mutex;
  /// Newest first, as a freed model may still be listed when another takes its address.
  std::vector<std::pair<const ShardedParams*, std::shared_ptr<TensorParallelGroup>>> entries;
};

TensorParallelGroups& registered_groups() {
  static auto* const kGroups = new TensorParallelGroups();
  return *kGroups;
}

/// An all-gathered copy of a weight for an operator to write. Where there is a master weight it is
/// fp32, so that what is written is not rounded on its way there.
class FullWriteBuffer {
 public:
  FullWriteBuffer(SplitWeight weight, const at::Tensor& view) : weight_(std::move(weight)) {
    ShardedTensor& sharded = weight_.sharded;
    sharded.local = sharded.local.detach();
    memory_ = sharded.collect();
    widened_ = weight_.params->traits().mixed && view.dtype() == memory_.dtype() &&
               at::isReducedFloatingType(memory_.scalar_type());
    if (widened_) memory_ = memory_.to(at::kFloat);
  }

  bool is_widened() const { return widened_; }

  at::Tensor view_like(const at::Tensor& view) const {
    return widened_ ? restride(memory_, Strided::of(view)) : on_storage(view, memory_.storage());
  }

  void keep() const {
    const at::NoGradGuard no_grad;
    const auto& [tp_group, whole, split, local] = weight_.sharded;
    const at::Tensor part = tp_group->take(restride(memory_.detach(), whole), split);
    if (widened_) {
      // Elements that were left alone keep the bits that only their master weights have.
      const at::Tensor changed = part != local;
      local.masked_scatter_(changed, part.masked_select(changed));
    } else {
      local.copy_(part);
    }
    weight_.note_write();
  }

 private:
  SplitWeight weight_;
  at::Tensor memory_;
  bool widened_ = false;
};

}  // namespace

std::shared_ptr<void> register_tp_group(const ShardedParams& params,
                                        std::shared_ptr<TensorParallelGroup> tp_group) {
  TensorParallelGroups& groups = registered_groups();
  const std::lock_guard lock(groups.mutex);
  groups.entries.insert(groups.entries.begin(), {&params, tp_group});
  return {tp_group.get(), [&groups, tp_group](void*) {
            const std::lock_guard at_end(groups.mutex);
            std::erase_if(groups.entries,
                          [&](const auto& entry) { return entry.second == tp_group; });
          }};
}

std::shared_ptr<TensorParallelGroup> tp_group_of(const ShardedParams& params) {
  TensorParallelGroups& groups = registered_groups();
  const std::lock_guard lock(groups.mutex);
  for (const auto& [owner, tp_group] : groups.entries) {
    if (owner == &params) return tp_group;
  }
  return nullptr;
}

std::optional<SplitWeight> SplitWeight::find(const at::Tensor& view) {
  const std::optional<Tag> tag = find_tag(view);
  if (!tag || !tag->non_local || tag->gradient) return std::nullopt;
  std::shared_ptr<ShardedParams> params = tag->owner.lock();
  std::shared_ptr<TensorParallelGroup> tp_group = params ? tp_group_of(*params) : nullptr;
  const Split* split = tp_group ? tp_group->split_of(tag->parameter) : nullptr;
  if (split == nullptr || split->is_whole()) return std::nullopt;

  const at::Tensor& shown = params->weights().user_tensor(tag->parameter);
  at::Tensor local = params->weights().tensor(tag->parameter);
  if (local.requires_grad() != shown.requires_grad())
    local.set_requires_grad(shown.requires_grad());
  if (!view.requires_grad()) local = without_history(local);
  const Strided whole = Strided::of(params->weights().user_meta(tag->parameter));
  return SplitWeight{
      std::move(params), tag->parameter, {std::move(tp_group), whole, *split, std::move(local)}};
}

bool SplitWeight::can_bypass(const at::Tensor& view) const {
  if (!is_recorded(view)) return true;
  const at::Tensor& shown = params->weights().user_tensor(parameter);
  if (has_gradient_hooks(shown)) {
    return false;
  }
  if (view.is_same(shown)) return true;
  const NodePtr end = behind_views(view);
  return end && end == try_get_grad_accumulator(shown);
}

at::Tensor SplitWeight::gather(const at::Tensor& view) const {
  ShardedTensor data = sharded;
  data.local = without_history(data.local);
  at::Tensor whole = on_storage(view, data.collect().storage());
  if (is_recorded(view)) {
    give_history(whole, data.tp_group->node_before(
                            "WholeWeightBackward", view,
                            [](TensorParallelGroup&, auto& gradient) { return gradient; }));
  }
  return whole;
}

void SplitWeight::note_write() const {
  increment_version(params->weights().user_tensor(parameter));
}

void run_with_whole_weights(Call& call) {
  std::map<std::pair<const ShardedParams*, int>, FullWriteBuffer> buffers;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  bool widened = false;
  call.replace_operands([&](const Operand& operand) {
    const at::Tensor& tensor = operand.tensor;
    const std::optional<SplitWeight> weight = SplitWeight::find(tensor);
    if (!weight) return tensor;
    if (call.info.communicates()) {
      fail("parameter '", weight->params->shards().layout().parameters()[weight->parameter].name,
           "' is split among the tensor-parallel ranks, so torch.distributed cannot send or fill "
           "it; give it a clone, or do this inside `with aliquot.gathered(model):`");
    }
    if (operand.usage < Usage::kUpdate) return weight->gather(tensor);
    TORCH_CHECK(!is_recorded(tensor),
                "a leaf Variable that requires grad is being used in an in-place operation.");
    const FullWriteBuffer& buffer =
        buffers.try_emplace({weight->params.get(), weight->parameter}, *weight, tensor)
            .first->second;
    widened = widened || buffer.is_widened();
    return written.emplace_back(tensor, buffer.view_like(tensor)).second;
  });
  if (widened) {
    call.replace_operands([&](const Operand& operand) {
      const at::Tensor& tensor = operand.tensor;
      const bool narrow =
          operand.usage < Usage::kUpdate && at::isReducedFloatingType(tensor.scalar_type());
      return narrow ? tensor.to(at::kFloat) : tensor;
    });
  }
  call.op.callBoxed(call.stack);
  for (const auto& [key, buffer] : buffers) buffer.keep();
  replace_tensors(call.results(), [&](size_t, const at::Tensor& tensor) {
    for (const auto& [original, copy] : written) {
      if (tensor.is_same(copy)) return original;
    }
    return tensor;
  });
}

}  // namespace aliquot
