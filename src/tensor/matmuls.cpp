// Sharding rules for matmuls and attention.
#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <c10/util/ScopeExit.h>

#include "base/error.h"
#include "graph/move_aside.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "tensor/late_weight_gradient.h"
#include "tensor/rules.h"

namespace aliquot {
namespace {

/// The label of the contracted dimension. Any other's is its negative index in the result.
constexpr int64_t kContracted = 0;

/// An operand of a matmul, with a label for each of its dimensions, as in einsum.
struct Factor {
  size_t position;
  at::Tensor tensor;
  c10::DimVector labels = {};

  Factor(const SplitCall& call, size_t at) : position(at), tensor(call.tensor(at)) {
    for (int64_t dim = -tensor.dim(); dim < 0; ++dim) labels.push_back(dim);
  }

  /// The dimension that has `label`, or -1.
  int64_t dim_of(int64_t label) const {
    const auto* found = std::find(labels.begin(), labels.end(), label);
    return found == labels.end() ? -1 : found - labels.begin();
  }
};

/// The keys or values for this rank's query heads, under grouped-query attention.
at::Tensor fit_groups(SplitCall& call, const at::Tensor& grouped, const Split& heads) {
  const int64_t dim = grouped.dim() - 3;
  const int64_t repeats = total_length(heads) / grouped.size(dim);
  const std::optional<Split> own = call.split_of(grouped);
  if (own && own->dim == dim && stretched(*own, heads.dim, repeats) == heads) {
    return call.fit(grouped, *own);
  }
  const at::Tensor groups =
      at::arange(total_length(heads), grouped.options().dtype(at::kLong)).floor_divide(repeats);
  return call.tp_group()
      .share(whole_of(grouped))
      .index_select(dim, call.tp_group().take(groups, stretched(heads, 0)));
}

/// A fused kernel draws its own dropout mask. Each rank's heads need a different one, and
/// afterwards the ranks need equal RNG states again.
at::Tensor run_with_forked_rng(const SplitCall& call, at::Generator generator) {
  at::Tensor state;
  {
    const Unintercepted plain;
    state = generator.get_state();
    move_aside(generator, concat("heads of rank ", call.tp_group().rank()));
  }
  const auto together = c10::make_scope_exit([&] {
    const Unintercepted plain;
    generator.set_state(state);
    move_aside(generator, "after attention");
  });
  return call.run();
}

at::Tensor run_linear(SplitCall& call, const at::Tensor& input, const at::Tensor& weight,
                      const at::Tensor& bias) {
  const std::optional<uint64_t> later = call.tp_group().during_all_reduce_of(input);
  const bool casts = input.dtype() != weight.dtype() || !input.is_floating_point() ||
                     at::autocast::is_autocast_enabled(input.device().type());
  const bool plain_bias = !bias.defined() || (bias.dtype() == weight.dtype() &&
                                              bias.sizes() == weight.sizes().slice(0, 1));
  if (!later || !is_recorded(weight) || input.dim() < 2 || casts || !plain_bias) return call.run();
  call.set(0, without_history(input));
  call.set(1, without_history(weight));
  if (bias.defined()) call.set(2, without_history(bias));
  return with_late_weight_gradient(call.run(), input, weight, bias, *later);
}

}  // namespace

bool split_matmul(SplitCall& call) {
  const bool linear = call.name() == "linear";
  const bool adds = call.name() == "addmm" || call.name() == "baddbmm";
  Factor left(call, adds ? 1 : 0);
  Factor right(call, adds ? 2 : 1);
  const size_t bias_position = adds ? 0 : 2;
  const at::Tensor bias = linear || adds ? call.tensor(bias_position) : at::Tensor();
  const int64_t dims = right.tensor.dim();
  if (dims < 2 || left.tensor.dim() < (dims == 2 ? 1 : 2) || (linear && dims != 2) ||
      !call.given("out_dtype").isNone()) {
    return false;
  }
  left.labels.back() = kContracted;
  right.labels[dims - 2] = kContracted;
  if (linear) right.labels = {-1, kContracted};
  if (left.tensor.size(-1) != right.tensor.size(right.dim_of(kContracted))) return false;

  // A weight keeps its sharding, and an activation is resharded to match.
  const bool left_leads = find_tag(left.tensor) && call.split_of(left.tensor);
  const Factor& lead = !left_leads && call.split_of(right.tensor) ? right : left;
  const std::optional<Split> split = call.split_of(lead.tensor);
  if (!split) return false;
  const int64_t label = lead.labels[split->dim];
  const auto fit = [&](const Factor& factor) {
    at::Tensor fitted = call.fit(factor.tensor, stretched(*split, factor.dim_of(label)));
    call.set(factor.position, fitted);
    return fitted;
  };
  const at::Tensor left_part = fit(left);
  const at::Tensor right_part = fit(right);
  if (!left_part.defined() || !right_part.defined()) return false;
  if (label != kContracted) {
    const at::Tensor bias_part = bias.defined() ? fit({call, bias_position}) : bias;
    if (bias.defined() && !bias_part.defined()) return false;
    const at::Tensor result =
        linear ? run_linear(call, left_part, right_part, bias_part) : call.run();
    return call.finish({call.from_local(result, stretched(*split, result.dim() + label))});
  }

  // Row-parallel: all-reduces the partial results, and then adds the bias once.
  const at::Scalar alpha = adds ? call.given("alpha").toScalar() : 1;
  const at::Scalar beta = adds ? call.given("beta").toScalar() : 1;
  if (linear) call.set(bias_position, {});
  const at::Tensor term = adds ? left_part.matmul(right_part) : call.run();
  const at::Tensor total = call.tp_group().sum(alpha.equal(1) ? term : term * alpha);
  if (!bias.defined() || beta.equal(0)) return call.finish({total});
  return call.finish({total.add(whole_of(bias).to(total.scalar_type()), beta)});
}

bool split_attention(SplitCall& call) {
  const at::Tensor query = call.tensor(0);
  const std::optional<Split> split = call.split_of(query);
  if (!split || split->dim > query.dim() - 3) return false;
  const int64_t label = split->dim - query.dim();
  if (call.tensor(1).dim() != query.dim() || call.tensor(2).dim() != query.dim()) return false;
  for (const size_t position : {0, 1, 2, 3}) {
    const at::Tensor tensor = call.tensor(position);
    if (!tensor.defined()) continue;
    const bool grouped = label == -3 && (position == 1 || position == 2) &&
                         call.given("enable_gqa").toBool() && tensor.size(-3) > 0 &&
                         tensor.size(-3) < query.size(-3) && query.size(-3) % tensor.size(-3) == 0;
    if (grouped) {
      call.set(position, fit_groups(call, tensor, *split));
    } else if (!call.fit(position, stretched(*split, tensor.dim() + label))) {
      return false;
    }
  }
  const at::Tensor result =
      call.given("dropout_p").toDouble() > 0
          ? run_with_forked_rng(call, at::globalContext().defaultGenerator(query.device()))
          : call.run();
  // Torch's fused kernels lay their result out like the query.
  return call.finish({call.from_local(result, *split, pointwise_order(query.sizes(), {query}))});
}

}  // namespace aliquot
