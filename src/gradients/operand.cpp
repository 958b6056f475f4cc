#include "gradients/operand.h"

#include <ATen/ops/empty_strided.h>

namespace aliquot {

std::optional<GradientOperand> GradientOperand::of(const at::Tensor& tensor) {
  const std::optional<Tag> tag = find_tag(tensor);
  const auto params = tag && tag->gradient ? tag->owner.lock() : nullptr;
  auto access = params ? params->gradient_access.lock() : nullptr;
  if (!tag || !access) return std::nullopt;
  access->require_usable(tag->parameter, tensor);
  return GradientOperand{std::move(access), tag->parameter, tensor};
}

bool GradientOperand::is_whole() const {
  const at::Tensor& meta = access->weights().user_meta(parameter);
  return tensor.numel() == meta.numel() && tensor.is_non_overlapping_and_dense() &&
         tensor.scalar_type() == placeholder_type(meta) && !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor GradientOperand::gather() const {
  access->before_gather();
  const OwnOperators own;
  const at::Tensor& meta = access->weights().user_meta(parameter);
  const at::Tensor values = with_strides_of(meta, access->gather(parameter));
  // Where the model is split, it may be a view of a larger message.
  const bool copies = values.storage().nbytes() != values.nbytes();
  return flat_view(values, 0, values.numel()).to(placeholder_type(meta), false, copies);
}

at::Tensor GradientOperand::local_elements(const at::Tensor& dense) const {
  const Weights& weights = access->weights();
  if (!weights.shards().local_shard(parameter).held) return dense.new_empty({0});
  const at::Tensor& meta = weights.user_meta(parameter);
  return weights.local_elements(parameter, dense.as_strided(meta.sizes(), meta.strides()));
}

}  // namespace aliquot
