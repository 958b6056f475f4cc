#include "tiles/attention_blocks.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/cat.h>

#include <cmath>

namespace aliquot::tiles {
namespace {

at::Tensor widened(const at::Tensor& tile) {
  return tile.to(math_type(tile.scalar_type()));
}

/// The fused kernel takes the last dimension to be contiguous.
at::Tensor with_whole_rows(const at::Tensor& tile) {
  return widened(tile.stride(-1) == 1 ? tile : tile.contiguous());
}

std::optional<at::Tensor> mask_for_kernel(const AttentionBlock& block) {
  return block.mask.defined() ? std::optional(with_whole_rows(block.mask)) : std::nullopt;
}

/// With the heads of queries that share a head of keys in a dimension of their own.
at::Tensor grouped(const at::Tensor& tile, const AttentionBlock& block) {
  return widened(tile).unflatten(1, {block.key.size(1), -1});
}

at::Tensor hide_future(const at::Tensor& scores) {
  const at::Tensor future = scores.new_ones({scores.size(-2), scores.size(-1)}, at::kBool).triu_(1);
  return scores.masked_fill(future, -HUGE_VAL);
}

at::Tensor scores_of(const AttentionBlock& block) {
  at::Tensor scores =
      grouped(block.query, block).matmul(grouped(block.key, block).mT()).mul_(block.scale);
  if (block.mask.defined()) scores.flatten(1, 2).add_(block.mask);
  return block.causal ? hide_future(scores) : scores;
}

Tiles forward_in_matmuls(const AttentionBlock& block) {
  const at::Tensor scores = scores_of(block);
  const at::Tensor most = scores.amax(-1, true);
  const at::Tensor weights = scores.sub_(most.masked_fill(most == -HUGE_VAL, 0)).exp_();
  const at::Tensor sum = weights.sum(-1, true).clamp_min_(1);
  return {weights.matmul(grouped(block.value, block)).div_(sum).flatten(1, 2), most.flatten(1, 2),
          sum.flatten(1, 2)};
}

}  // namespace

// An accelerator's fused kernels differ in how they lay out the log-sum-exp and align a causal
// mask, so its blocks are matmuls, as are those of fp64, for which speed matters least.
bool AttentionBlock::is_fused(at::TensorOptions options) {
  return options.device().is_cpu() && options.dtype() != at::kDouble;
}

Tiles AttentionBlock::forward() const {
  if (!is_fused(query.options())) return forward_in_matmuls(*this);
  const auto [output, lse] = at::_scaled_dot_product_flash_attention_for_cpu(
      with_whole_rows(query), with_whole_rows(key), with_whole_rows(value), 0, causal,
      mask_for_kernel(*this), scale);
  const at::Tensor one = lse.new_ones({});
  if (!mask.defined()) return {output, lse.unsqueeze(-1), one};
  const at::Tensor seen =
      causal ? hide_future(mask.expand({-1, -1, query.size(2), key.size(2)})) : mask;
  return {output, lse.unsqueeze(-1).masked_fill(seen.amax(-1, true) == -HUGE_VAL, -HUGE_VAL), one};
}

Tiles AttentionBlock::forward_by_heads() const {
  const int64_t heads = query.size(1);
  std::array<Tiles, 3> parts;
  for (int64_t head = 0; head < heads; ++head) {
    AttentionBlock own = *this;
    for (at::Tensor* each : {&own.query, &own.key, &own.value, &own.mask})
      *each = each->narrow(1, head * each->size(1) / heads, 1);
    const Tiles results = forward_in_matmuls(own);
    for (size_t i = 0; i < parts.size(); ++i) parts.at(i).push_back(results[i]);
  }
  return {at::cat(parts[0], 1), at::cat(parts[1], 1), at::cat(parts[2], 1)};
}

Tiles AttentionBlock::backward(const at::Tensor& gradient, const at::Tensor& output,
                               const at::Tensor& lse) const {
  if (is_fused(query.options())) {
    const auto [of_query, of_key, of_value] =
        at::_scaled_dot_product_flash_attention_for_cpu_backward(
            with_whole_rows(gradient), with_whole_rows(query), with_whole_rows(key),
            with_whole_rows(value), with_whole_rows(output), lse.squeeze(-1), 0, causal,
            mask_for_kernel(*this), scale);
    return {of_query, of_key, of_value};
  }
  const at::Tensor weights = scores_of(*this).sub_(grouped(lse, *this)).exp_();
  const at::Tensor above = grouped(gradient, *this);
  const at::Tensor of_scores = above.matmul(grouped(value, *this).mT())
                                   .sub_((above * grouped(output, *this)).sum(-1, true))
                                   .mul_(weights)
                                   .mul_(scale);
  return {of_scores.matmul(grouped(key, *this)).flatten(1, 2),
          of_scores.mT().matmul(grouped(query, *this)).sum(2), weights.mT().matmul(above).sum(2)};
}

}  // namespace aliquot::tiles
