#include "dispatch/operators.h"

#include <sstream>
#include <unordered_map>

namespace aliquot {
namespace {

using Table = std::unordered_map<std::string, OperatorTraits>;

void add(Table& table, const std::string& space, OperatorTraits traits, const char* names) {
  std::istringstream words(names);
  for (std::string name; words >> name;) table[space + name] = traits;
}

Table make_table() {
  Table table;
  const auto aten = [&](OperatorTraits traits, const char* names) {
    add(table, "aten::", traits, names);
  };
  aten(
      {Role::kNoData},
      "empty_like zeros_like full_like rand_like randn_like randint_like new_empty new_zeros "
      "new_ones new_full new_empty_strided size stride numel dim sym_size sym_stride sym_numel "
      "sym_storage_offset is_contiguous sym_is_contiguous is_floating_point is_complex is_signed "
      "is_conj is_neg is_inference is_leaf is_same_size is_set_to result_type output_nr _version "
      "retains_grad data _has_compatible_shallow_copy_type to type_as expand_as view_as reshape_as "
      "_unsafe_view requires_grad_ retain_grad detach_ record_stream set_data t_ transpose_ "
      "squeeze_ "
      "unsqueeze_ as_strided_");
  aten({Role::kSeed}, "ones_like");
  aten({Role::kZero}, "zero_ _foreach_zero_");
  aten({Role::kRenormRows}, "embedding_renorm_");
  add(table, "c10d::", {}, "check_for_nan");
  add(table, "c10d::", {Role::kTransfer}, "send recv_ recv_any_source_");

  aten({.mixing = Mixing::kFollowWeight},
       "linear bilinear matmul linalg_matmul mm bmm mv dot vdot inner addmm addbmm baddbmm addmv "
       "addr "
       "einsum tensordot linalg_multi_dot linalg_vecdot _grouped_mm conv1d conv2d conv3d "
       "conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution prelu lstm gru "
       "rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell embedding_bag "
       "_native_multi_head_attention _transformer_encoder_layer_fwd");
  aten({.mixing = Mixing::kAttention}, "scaled_dot_product_attention");
  aten({.mixing = Mixing::kWiden},
       "mse_loss smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss binary_cross_entropy "
       "cross_entropy_loss nll_loss nll_loss2d nll_loss_nd grid_sampler cdist lerp linalg_cross");
  aten({.mixing = Mixing::kNorm}, "batch_norm instance_norm layer_norm group_norm rms_norm");
  aten({.mixing = Mixing::kFollowSelf},
       "index_add index_add_ index_copy index_copy_ index_put index_put_ scatter scatter_ "
       "scatter_add "
       "scatter_add_ scatter_reduce scatter_reduce_ masked_scatter masked_scatter_ lerp_ addmm_");

  std::istringstream wide(
      "sum nansum prod cumsum cumprod logsumexp var std var_mean std_mean norm frobenius_norm "
      "nuclear_norm linalg_norm linalg_vector_norm linalg_matrix_norm dist cdist pdist "
      "pairwise_distance renorm cosine_similarity softmax log_softmax softplus "
      "pow square exp expm1 log log2 log10 log1p reciprocal rsqrt sinh cosh tan acos asin erfinv "
      "cross_entropy_loss nll_loss nll_loss2d nll_loss_nd poisson_nll_loss kl_div l1_loss mse_loss "
      "smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits ctc_loss "
      "cosine_embedding_loss hinge_embedding_loss margin_ranking_loss soft_margin_loss "
      "multi_margin_loss multilabel_margin_loss triplet_margin_loss");
  for (std::string name; wide >> name;) table["aten::" + name].overflows_fp16 = true;
  for (const char* name : {"aten::clone", "aten::_to_copy", "aten::copy_", "aten::_foreach_copy_",
                           "aten::cat", "aten::stack"}) {
    table[name].copies = true;
  }
  return table;
}

}  // namespace

OperatorTraits traits_of(const std::string& name) {
  static const Table* const kTable = new Table(make_table());
  const auto found = kTable->find(name);
  if (found != kTable->end()) return found->second;
  // Not listed, since releases of torch add to them.
  return {name.starts_with("c10d::") ? Role::kCollective : Role::kOrdinary};
}

}  // namespace aliquot
