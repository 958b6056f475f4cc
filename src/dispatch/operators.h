// The one table of what the layers know of each operator. Adding to it: docs/architecture.md.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace aliquot {

enum class Role : uint8_t {
  kOrdinary,
  /// Reads only its arguments' sizes and dtypes. An operator that it calls may read their data.
  kNoData,
  /// ones_like, with which autograd seeds a backward pass.
  kSeed,
  /// zero_, which clears a gradient.
  kZero,
  /// An embedding's max_norm.
  kRenormRows,
  /// A call of torch.distributed for a whole process group.
  kCollective,
  /// A send or a receive of torch.distributed.
  kPointToPoint,
};

/// What to cast to when an operator that wants one floating-point dtype is given several.
enum class CastRule : uint8_t {
  kNone,
  /// Matmuls and convolutions: the weight's dtype, or else half precision.
  kFollowWeight,
  /// As `kFollowWeight`, but on a CPU the mask may stay fp32.
  kAttention,
  /// Losses and the like: fp32.
  kFp32,
  /// Normalisation: the dtype of the running statistics, which are written and so cannot be cast.
  kNorm,
  /// Scatters: the first argument's dtype.
  kFollowSelf,
};

/// How an operator runs on tensor-parallel shards; src/tensor/rules.h has the code of each.
enum class ShardingRule : uint8_t {
  /// Its operands are all-gathered.
  kNone,
  kPointwise,
  kMatmul,
  kAttention,
  kEmbedding,
  kRenormRows,
  kCrossEntropy,
  kDropout,
  kNorm,
  kConcatenation,
  /// It works along the dimensions in its argument `dim`.
  kAlongDim,
  /// It touches no data itself, and the operators that it calls have rules.
  kDecomposes,
  /// A view that is taken on the way to the tensor's memory, as by printing, NumPy and tolist.
  kExposesMemory,
};

/// How an operator's work follows from its shapes; graph/costs.cpp has the formulas. A rule also
/// covers the operator's `_backward`, where that is listed.
enum class CostRule : uint8_t {
  /// It reads its operands and writes its results, once.
  kMemoryBound,
  kAllocation,
  /// It reads only as many elements as it writes.
  kLookup,
  kEmbedding,
  /// Its first two arguments are the factors.
  kMatmul,
  /// Its factors follow a bias.
  kAddMatmul,
  kGroupedMatmul,
  kConvNd,
  kConvTransposeNd,
  /// An argument says whether it is transposed.
  kConvolution,
  kAttention,
  kCpuFlashAttention,
  kRnnLayer,
};

/// How an operator is divided when its tensors are tiled; src/tiles/rules.h has the code of each.
/// A rule also covers the operators' backward ones, where those are listed.
enum class TilingRule : uint8_t {
  /// It runs whole, if that fits.
  kNone,
  /// Its kernel only calls other operators, which have rules.
  kDecomposes,
  /// It touches no data.
  kMetadata,
  /// It is composite, and still takes pointers to tensors, so none of those may be tiled.
  kReadsMemory,
  kAllocation,
  kFill,
  kCopy,
  kConcatenation,
  kRearranging,
  kPointwise,
  /// Pointwise, and then reduced as its argument `reduction` says.
  kPointwiseLoss,
  kEqual,
  kTriangle,
  kRandom,
  kDropout,
  /// It works on each row along its argument `dim`.
  kAlongDim,
  kSoftmax,
  kReduction,
  kNllLoss,
  kEmbedding,
  kIndexing,
  kMatmul,
  kGroupedMatmul,
  kConvolution,
  kMaxPool,
  kResampling,
  kBatchNorm,
  kGroupNorm,
  kLayerNorm,
  kAttention,
};

/// Along which dimensions context parallelism may split a layer's input.
enum class InputRule : uint8_t {
  kNone,
  /// Those that a convolution slides over.
  kSpatial,
  /// The last of an embedding's indices.
  kTokens,
  /// Those before the features.
  kRows,
};

/// What an operator's backward needs of the floating-point tensors that it saves;
/// activations/encoding.cpp keeps no more.
enum class SaveRule : uint8_t {
  kAll,
  /// Their signs.
  kRelu,
  kLeakyRelu,
  kShape,
  /// Their shapes, and where in its window each maximum was.
  kMaxPool,
};

struct OperatorInfo {
  Role role = Role::kOrdinary;
  CastRule cast = CastRule::kNone;
  ShardingRule sharding = ShardingRule::kNone;
  TilingRule tiling = TilingRule::kNone;
  InputRule splits_input = InputRule::kNone;
  SaveRule saves = SaveRule::kAll;
  CostRule cost = CostRule::kMemoryBound;
  /// Its result or a sum inside it may pass fp16's range, so it runs in fp32, as under autocast.
  bool overflows_fp16 = false;
  /// Its result holds its arguments' values, as a backup of the weights does.
  bool copies = false;
  /// It writes every element of its first argument, and reads none.
  bool overwrites_self = false;
  /// Running it twice on equal arguments is not the same as running it once.
  bool stateful = false;
  /// `tensor.data = other` calls this, and no other operator.
  bool precedes_set_data = false;
  /// It gives a tensor a forward-mode tangent.
  bool makes_dual = false;

  // The fields below come from the schema.
  bool is_aten = false;
  bool is_view = false;
  bool is_random = false;
  /// It is written as calls of other operators, which autograd sees in its place.
  bool is_composite = false;
  /// It has running statistics, which most schemas do not mark as written.
  bool has_statistics = false;
  /// It may write some argument.
  bool is_mutable = false;
  uint16_t argument_count = 0;
  uint16_t result_count = 0;

  bool communicates() const { return role == Role::kCollective || role == Role::kPointToPoint; }
  /// Whether its kernel can be trusted to write only the operands that are known to be written.
  bool declares_writes() const { return is_aten || communicates(); }
  bool reads_data() const { return role != Role::kNoData && role != Role::kSeed; }
};

/// Lock-free, and quick for torch's own operators.
OperatorInfo info_of(const c10::OperatorHandle& op);

}  // namespace aliquot
