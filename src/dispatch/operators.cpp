#include "dispatch/operators.h"

#include <array>
#include <atomic>
#include <sstream>
#include <unordered_map>

namespace aliquot {
namespace {

/// Keyed by a name without "aten::": "addmm" for all overloads, or "addmm.out" for one.
class OperatorTable : public std::unordered_map<std::string, OperatorInfo> {
 public:
  OperatorTable() {
    add(Role::kNoData,
        "empty_like zeros_like full_like rand_like randn_like randint_like new_empty new_zeros "
        "new_ones new_full new_empty_strided size stride numel dim sym_size sym_stride sym_numel "
        "sym_storage_offset is_contiguous sym_is_contiguous is_floating_point is_complex is_signed "
        "is_conj is_neg is_inference is_leaf is_same_size is_set_to result_type output_nr _version "
        "retains_grad data _has_compatible_shallow_copy_type to type_as expand_as view_as "
        "reshape_as _unsafe_view requires_grad_ retain_grad detach_ record_stream set_data t_ "
        "transpose_ squeeze_ unsqueeze_ as_strided_");
    add(Role::kSeed, "ones_like");
    add(Role::kZero, "zero_ _foreach_zero_");
    add(Role::kRenormRows, "embedding_renorm_");
    add(Role::kOrdinary, "c10d::check_for_nan");
    add(Role::kPointToPoint, "c10d::send c10d::recv_ c10d::recv_any_source_");

    add(CastRule::kFollowWeight,
        "linear bilinear matmul linalg_matmul mm bmm mv dot vdot inner addmm addbmm baddbmm addmv "
        "addr einsum tensordot linalg_multi_dot linalg_vecdot _grouped_mm conv1d conv2d conv3d "
        "conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution prelu lstm gru "
        "rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell embedding_bag "
        "_native_multi_head_attention _transformer_encoder_layer_fwd");
    add(CastRule::kAttention, "scaled_dot_product_attention");
    add(CastRule::kFp32,
        "mse_loss smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss "
        "binary_cross_entropy cross_entropy_loss nll_loss nll_loss2d nll_loss_nd grid_sampler "
        "cdist lerp linalg_cross");
    add(CastRule::kNorm, "batch_norm instance_norm layer_norm group_norm rms_norm");
    add(CastRule::kFollowSelf,
        "index_add index_add_ index_copy index_copy_ index_put index_put_ scatter scatter_ "
        "scatter_add scatter_add_ scatter_reduce scatter_reduce_ masked_scatter masked_scatter_ "
        "lerp_ addmm_");
    set(&OperatorInfo::overflows_fp16, true,
        "sum nansum prod cumsum cumprod logsumexp var std var_mean std_mean norm frobenius_norm "
        "nuclear_norm linalg_norm linalg_vector_norm linalg_matrix_norm dist cdist pdist "
        "pairwise_distance renorm cosine_similarity softmax log_softmax softplus pow square exp "
        "expm1 log log2 log10 log1p reciprocal rsqrt sinh cosh tan acos asin erfinv "
        "cross_entropy_loss nll_loss nll_loss2d nll_loss_nd poisson_nll_loss kl_div l1_loss "
        "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits "
        "ctc_loss cosine_embedding_loss hinge_embedding_loss margin_ranking_loss soft_margin_loss "
        "multi_margin_loss multilabel_margin_loss triplet_margin_loss");

    add(ShardingRule::kMatmul, "linear matmul mm bmm addmm baddbmm");
    add(ShardingRule::kAttention, "scaled_dot_product_attention");
    add(ShardingRule::kEmbedding, "embedding");
    add(ShardingRule::kRenormRows, "embedding_renorm_");
    add(ShardingRule::kCrossEntropy, "cross_entropy_loss");
    add(ShardingRule::kDropout, "native_dropout");
    add(ShardingRule::kNorm, "layer_norm rms_norm");
    add(ShardingRule::kConcatenation, "cat stack");
    add(ShardingRule::kAlongDim,
        "softmax log_softmax _softmax _log_softmax _safe_softmax cumsum index_select sum mean amax "
        "amin max min argmax argmin logsumexp var std norm linalg_vector_norm");
    // Beside those that torch tags as pointwise.
    add(ShardingRule::kPointwise,
        "_to_copy clone copy_ fill_ zero_ where masked_fill masked_fill_ square square_ gelu gelu_ "
        "silu silu_ relu relu_ relu6 relu6_ leaky_relu leaky_relu_ elu elu_ selu selu_ celu celu_ "
        "mish mish_ softplus hardtanh hardtanh_ hardswish hardswish_ hardsigmoid hardsigmoid_ "
        "log_sigmoid threshold threshold_");
    add(ShardingRule::kDecomposes,
        "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout einsum tensordot concat "
        "concatenate linalg_matmul multiply divide subtract _scaled_dot_product_attention_math "
        "_fused_sdp_choice repeat_interleave.self_int");
    add(ShardingRule::kExposesMemory, "detach resolve_conj resolve_neg");

    add_tiling_rules();

    set(&OperatorInfo::splits_input, InputRule::kSpatial,
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution");
    set(&OperatorInfo::splits_input, InputRule::kTokens, "embedding");
    set(&OperatorInfo::splits_input, InputRule::kRows, "linear matmul layer_norm rms_norm");

    add(SaveRule::kRelu, "relu relu_");
    add(SaveRule::kLeakyRelu, "leaky_relu leaky_relu_");
    add(SaveRule::kShape,
        "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d reflection_pad1d "
        "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d");
    add(SaveRule::kMaxPool, "max_pool2d_with_indices max_pool3d_with_indices");

    add(CostRule::kAllocation,
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided");
    add(CostRule::kLookup,
        "index index_select gather nll_loss_forward nll_loss_backward nll_loss2d_forward "
        "nll_loss2d_backward");
    add(CostRule::kEmbedding, "embedding embedding_bag embedding_renorm_");
    add(CostRule::kMatmul, "linear matmul mm bmm mv");
    add(CostRule::kAddMatmul, "addmm baddbmm");
    add(CostRule::kGroupedMatmul, "_grouped_mm");
    add(CostRule::kConvNd, "conv1d conv2d conv3d conv_tbc");
    add(CostRule::kConvTransposeNd, "conv_transpose1d conv_transpose2d conv_transpose3d");
    add(CostRule::kConvolution, "convolution convolution_backward");
    add(CostRule::kAttention, "scaled_dot_product_attention");
    add(CostRule::kCpuFlashAttention,
        "_scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_flash_attention_for_cpu_backward");
    add(CostRule::kRnnLayer, "mkldnn_rnn_layer mkldnn_rnn_layer_backward");

    set(&OperatorInfo::copies, true, "clone _to_copy copy_ _foreach_copy_ cat stack");
    set(&OperatorInfo::overwrites_self, true, "uniform_ normal_ bernoulli_ fill_ zero_ copy_");
    // Those that keep their random state in a tensor, and those that change a storage.
    set(&OperatorInfo::stateful, true,
        "_cudnn_rnn miopen_rnn _cudnn_init_dropout_state set_ resize_ resize_as_");
    set(&OperatorInfo::precedes_set_data, true, "_has_compatible_shallow_copy_type");
    set(&OperatorInfo::makes_dual, true, "_make_dual");
  }

 private:
  void add_tiling_rules() {
    add(TilingRule::kDecomposes,
        "empty_like empty_permuted new_empty new_empty_strided zeros ones full zeros_like "
        "ones_like full_like new_zeros new_ones new_full rand randn randint rand_like randn_like "
        "randint_like bernoulli slice_backward select_backward constant_pad_nd repeat stack "
        "index_fill index_put index_put_ masked_scatter masked_scatter_backward slice_scatter "
        "select_scatter as_strided_copy as_strided_scatter fill rot90");
    add(TilingRule::kReadsMemory, "quantile nanquantile");
    add(TilingRule::kMetadata,
        "t_ transpose_ squeeze_ unsqueeze_ as_strided_ detach_ is_set_to is_same_size is_pinned "
        "unsafe_split unsafe_split_with_sizes record_stream _fused_sdp_choice "
        "_has_same_storage_numel");
    add(TilingRule::kAllocation, "empty empty_strided");
    add(TilingRule::kFill, "fill_ zero_");
    add(TilingRule::kCopy, "clone _to_copy copy_");
    add(TilingRule::kConcatenation, "cat");
    add(TilingRule::kRearranging, "roll pixel_shuffle pixel_unshuffle");
    // Beside those that run pointwise on tensor-parallel shards, and their in-place forms.
    add(TilingRule::kPointwise,
        "leaky_relu_backward elu_backward mish_backward softplus_backward hardtanh_backward "
        "hardswish_backward hardsigmoid_backward softshrink_backward log_sigmoid_forward "
        "log_sigmoid_backward _prelu_kernel _prelu_kernel_backward floor_divide floor_divide_ abs_ "
        "eq_ ne_ lt_ le_ gt_ ge_ polar complex hardshrink_backward rsub");
    add(TilingRule::kPointwiseLoss,
        "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss "
        "huber_loss_backward soft_margin_loss soft_margin_loss_backward binary_cross_entropy "
        "binary_cross_entropy_backward binary_cross_entropy_with_logits");
    add(TilingRule::kEqual, "equal");
    add(TilingRule::kTriangle, "tril triu tril_ triu_");
    add(TilingRule::kRandom, "bernoulli_ uniform_ normal_ random_ exponential_");
    add(TilingRule::kDropout, "native_dropout");
    add(TilingRule::kAlongDim,
        "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ cumsum "
        "cumsum_ cumprod logcumsumexp sort topk glu glu_backward");
    add(TilingRule::kSoftmax,
        "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data");
    add(TilingRule::kReduction,
        "sum mean prod amax amin aminmax max min argmax argmin any all count_nonzero logsumexp var "
        "std "
        "var_mean std_mean norm linalg_vector_norm");
    add(TilingRule::kNllLoss,
        "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward");
    add(TilingRule::kEmbedding, "embedding embedding_dense_backward");
    add(TilingRule::kIndexing,
        "index _index_put_impl_ index_select index_add index_add_ index_copy index_copy_ "
        "index_fill_ masked_select masked_scatter_ "
        "nonzero");
    add(TilingRule::kMatmul, "mm bmm mv dot addmm addmm_ baddbmm baddbmm_ addmv");
    add(TilingRule::kGroupedMatmul, "_grouped_mm");
    add(TilingRule::kConvolution, "convolution convolution_backward");
    add(TilingRule::kMaxPool,
        "max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices "
        "max_pool3d_with_indices_backward");
    add(TilingRule::kResampling, "flip");
    add_with_backward(
        TilingRule::kResampling,
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
        "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
        "upsample_trilinear3d upsample_bicubic2d avg_pool2d avg_pool3d _adaptive_avg_pool2d "
        "_adaptive_avg_pool3d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
        "replication_pad2d replication_pad3d");
    add_with_backward(TilingRule::kBatchNorm, "native_batch_norm cudnn_batch_norm");
    add_with_backward(TilingRule::kGroupNorm, "native_group_norm");
    add_with_backward(TilingRule::kLayerNorm, "native_layer_norm _fused_rms_norm");
    add_with_backward(
        TilingRule::kAttention,
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
        "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention");
  }

  void add_with_backward(TilingRule rule, const char* names) {
    std::istringstream words(names);
    for (std::string name; words >> name;)
      (*this)[name].tiling = (*this)[name + "_backward"].tiling = rule;
  }

  template <class Field>
  void set(Field OperatorInfo::*field, Field value, const char* names) {
    std::istringstream words(names);
    for (std::string name; words >> name;) (*this)[name].*field = value;
  }

  void add(Role role, const char* names) { set(&OperatorInfo::role, role, names); }
  void add(CastRule rule, const char* names) { set(&OperatorInfo::cast, rule, names); }
  void add(CostRule rule, const char* names) { set(&OperatorInfo::cost, rule, names); }
  void add(SaveRule rule, const char* names) { set(&OperatorInfo::saves, rule, names); }
  void add(TilingRule rule, const char* names) { set(&OperatorInfo::tiling, rule, names); }
  void add(ShardingRule rule, const char* names) { set(&OperatorInfo::sharding, rule, names); }
};

OperatorInfo look_up(const c10::OperatorHandle& op) {
  static const OperatorTable& table = *new OperatorTable();
  const c10::FunctionSchema& schema = op.schema();
  const bool is_aten = schema.name().starts_with("aten::");
  const std::string name = schema.name().substr(is_aten ? std::size("aten::") - 1 : 0);
  auto listed = table.find(name + "." + schema.overload_name());
  if (listed == table.end()) listed = table.find(name);
  OperatorInfo info = listed != table.end() ? listed->second : OperatorInfo();
  // Collectives are not listed, since releases of torch add to them.
  if (listed == table.end() && name.starts_with("c10d::")) info.role = Role::kCollective;

  const c10::AliasInfo* result =
      schema.returns().empty() ? nullptr : schema.returns().front().alias_info();
  info.is_aten = is_aten;
  info.is_view = result != nullptr && !result->isWrite();
  info.is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  info.is_composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  info.has_statistics = std::ranges::any_of(
      schema.arguments(), [](const auto& each) { return each.name().starts_with("running_"); });
  info.is_mutable = schema.is_mutable() || info.has_statistics || info.communicates();
  info.argument_count = static_cast<uint16_t>(schema.arguments().size());
  info.result_count = static_cast<uint16_t>(schema.returns().size());
  if (info.sharding == ShardingRule::kNone && is_aten && !info.is_random &&
      op.hasTag(at::Tag::pointwise)) {
    info.sharding = ShardingRule::kPointwise;
  }
  // An overload such as `max.other` is pointwise, whatever its name says.
  const bool unlisted = info.tiling == TilingRule::kNone || info.tiling == TilingRule::kReduction;
  if (unlisted && is_aten && !info.is_random &&
      (info.sharding == ShardingRule::kPointwise || op.hasTag(at::Tag::pointwise))) {
    info.tiling = TilingRule::kPointwise;
  }
  return info;
}

struct CachedInfo {
  const c10::OperatorName* name;
  OperatorInfo info;
};

/// An open hash table that only grows, with twice as many slots as ATen has operators. Those are
/// never deregistered, so an address is a safe key.
std::array<std::atomic<const CachedInfo*>, 8191> aten_infos;

}  // namespace

OperatorInfo info_of(const c10::OperatorHandle& op) {
  const c10::OperatorName* name = &op.operator_name();
  for (size_t slot = reinterpret_cast<uintptr_t>(name);; ++slot) {
    std::atomic<const CachedInfo*>& entry = aten_infos.at(slot % aten_infos.size());
    const CachedInfo* cached = entry.load(std::memory_order_acquire);
    if (cached != nullptr && cached->name == name) return cached->info;
    if (cached != nullptr) continue;
    const OperatorInfo info = look_up(op);
    if (!info.is_aten) return info;
    const auto* fresh = new CachedInfo{name, info};
    if (!entry.compare_exchange_strong(cached, fresh)) delete fresh;
    return info;
  }
}

}  // namespace aliquot
