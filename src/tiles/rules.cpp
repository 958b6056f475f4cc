#include "tiles/rules.h"

#include "internals/storage.h"

namespace aliquot::tiles {
namespace {

/// For an operator whose result is as large as its largest operand, weights aside.
Demand operand_demand(const RuleCall& call) {
  Demand demand;
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    if (!find_tag(tensor))
      demand.result = std::max(demand.result, bytes_of(tensor.sizes(), tensor));
  });
  return demand;
}

/// For one that may give much less than it is given. Sums and selections first widen masks to
/// int64.
Demand doubtful_demand(const RuleCall& call) {
  int64_t widened = 0;
  for_each_tensor(call.arguments, [&](size_t, const at::Tensor& tensor) {
    if (c10::isIntegralType(tensor.scalar_type(), true))
      widened = std::max(widened, tensor.numel() * int64_t{sizeof(int64_t)});
  });
  return {0, std::max(operand_demand(call).result, widened)};
}

}  // namespace

Rule rule_for(TilingRule family) {
  switch (family) {
    case TilingRule::kPointwise:
      return {pointwise, broadcast_demand};
    case TilingRule::kPointwiseLoss:
      return {pointwise_loss, doubtful_demand};
    case TilingRule::kEqual:
      return {equal};
    case TilingRule::kTriangle:
      return {triangle, broadcast_demand};
    case TilingRule::kAllocation:
      return {allocation, allocation_demand};
    case TilingRule::kFill:
      return {fill, broadcast_demand};
    case TilingRule::kCopy:
      return {copy, broadcast_demand};
    case TilingRule::kConcatenation:
      return {cat, cat_demand};
    case TilingRule::kRearranging:
      return {rearranging, operand_demand};
    case TilingRule::kRandom:
      return {random_fill, broadcast_demand};
    case TilingRule::kDropout:
      return {dropout, operand_demand};
    case TilingRule::kAlongDim:
      return {along_dim, doubtful_demand};
    case TilingRule::kSoftmax:
      return {softmax, operand_demand};
    case TilingRule::kReduction:
      return {reduction, doubtful_demand};
    case TilingRule::kNllLoss:
      return {nll_loss, doubtful_demand};
    case TilingRule::kEmbedding:
      return {embedding, embedding_demand};
    case TilingRule::kIndexing:
      return {indexing, doubtful_demand};
    case TilingRule::kMatmul:
      return {matmul, matmul_demand};
    case TilingRule::kGroupedMatmul:
      return {grouped_matmul, grouped_matmul_demand};
    case TilingRule::kConvolution:
      return {convolution, convolution_demand};
    case TilingRule::kMaxPool:
      return {max_pool, doubtful_demand};
    case TilingRule::kResampling:
      return {resampling, resampling_demand};
    case TilingRule::kBatchNorm:
      return {batch_norm, operand_demand};
    case TilingRule::kGroupNorm:
      return {group_norm, operand_demand};
    case TilingRule::kLayerNorm:
      return {layer_norm, operand_demand};
    case TilingRule::kAttention:
      return {attention, doubtful_demand};
    case TilingRule::kNone:
    case TilingRule::kDecomposes:
    case TilingRule::kMetadata:
    case TilingRule::kReadsMemory:
      break;
  }
  return {};
}

}  // namespace aliquot::tiles
