#include "tensor/rules.h"

#include "tensor/bypass.h"
#include "tensor/parallel.h"
#include "tensor/sharded_activation.h"
#include "tensor/split_weights.h"

namespace aliquot {
namespace {

std::optional<ShardedTensor> usable_part(const at::Tensor& tensor) {
  if (const ShardedTensor* sharded = activation_shard(tensor)) return *sharded;
  std::optional<SplitWeight> weight = SplitWeight::find(tensor);
  if (!weight || !weight->can_bypass(tensor)) return std::nullopt;
  return std::move(weight->sharded);
}

}  // namespace

at::Tensor whole_of(const at::Tensor& tensor) {
  make_whole(tensor);
  const std::optional<SplitWeight> weight = SplitWeight::find(tensor);
  return weight ? weight->gather(tensor) : tensor;
}

std::optional<Split> SplitCall::split_of(const at::Tensor& tensor) {
  const std::optional<ShardedTensor> sharded = usable_part(tensor);
  std::optional<Window> window = sharded ? sharded->window(tensor) : std::nullopt;
  if (!sharded || !window) return std::nullopt;
  if (!tp_group_) tp_group_ = sharded->tp_group;
  if (tp_group_->size() != sharded->tp_group->size()) return std::nullopt;
  return std::move(window->split);
}

at::Tensor SplitCall::fit(const at::Tensor& tensor, const Split& split) {
  if (split.dim < 0 || tensor.size(split.dim) == 1) return tp_group_->share(whole_of(tensor));
  if (tensor.size(split.dim) != total_length(split)) return {};
  if (split_of(tensor) != split) return tp_group_->take(whole_of(tensor), split);
  const at::Tensor part = usable_part(tensor)->part(tensor);
  // A write must reach the local shard's own history, from which the full tensor's is then rebuilt.
  const bool written = call_.op.schema().is_mutable() && tensor.is_same(this->tensor(0));
  return written ? part : part_in_place_of(tensor, part, split, tp_group_);
}

bool SplitCall::fit(size_t position, const Split& split) {
  if (!tensor(position).defined()) return true;
  const at::Tensor fitted = fit(tensor(position), split);
  set(position, fitted);
  return fitted.defined();
}

torch::jit::Stack SplitCall::run_boxed() const {
  torch::jit::Stack stack = arguments_;
  call_.op.callBoxed(stack);
  return stack;
}

at::Tensor SplitCall::from_local(const at::Tensor& local, const Split& split,
                                 const std::optional<DimOrder>& order) const {
  return make_sharded_activation(tp_group_, local, split,
                                 order ? *order : contiguous_order(local.dim()));
}

bool SplitCall::finish(torch::jit::Stack results) const {
  call_.finish(std::move(results));
  return true;
}

}  // namespace aliquot
