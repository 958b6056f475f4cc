#include "optim/norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "comm/chunked_transport.h"

namespace aliquot {
namespace {

constexpr double kClipEpsilon = 1e-6;

}  // namespace

GradientNorm gradient_norm(Shards& shards, const Subgroup& ranks, const std::string& call) {
  GradientNorm own;
  const std::vector<double> squares = shards.reducer().squares();
  for (int parameter = 0; parameter < std::ssize(squares); ++parameter) {
    if (!shards.local_shard(parameter).counted) continue;
    own.value += squares[parameter];
    if (own.first_not_finite < 0 && !std::isfinite(own.value)) own.first_not_finite = parameter;
  }
  GradientNorm total;
  for (const GradientNorm& of_rank : shards.all_gather_object(ranks, call, own)) {
    total.value += of_rank.value;
    const int first = of_rank.first_not_finite;
    if (first >= 0 && (total.first_not_finite < 0 || first < total.first_not_finite))
      total.first_not_finite = first;
  }
  total.value = std::sqrt(total.value);
  return total;
}

double clip_factor(const GradientNorm& norm, std::optional<double> max_norm) {
  if (!max_norm || norm.first_not_finite >= 0) return 1;
  return std::min(1.0, *max_norm / (norm.value + kClipEpsilon));
}

AsyncNorm::AsyncNorm(Shards& shards, std::optional<double> max_norm)
    : alarm_(shards.communicator().sequencer().alarm()) {
  std::vector<int> spans;
  for (int parameter = 0; parameter < std::ssize(shards.layout().parameters()); ++parameter) {
    if (!shards.reducer().has(parameter)) continue;
    const std::vector<int>& own = shards.layout().parameters()[parameter].spans;
    spans.insert(spans.end(), own.begin(), own.end());
    parameters_.resize(spans.size(), parameter);
  }
  const at::Tensor squares = shards.reducer().squares_on_device(spans);
  // How many spans come before the first that is not finite.
  const at::Tensor finite = squares.isfinite().cumprod(0, at::kDouble).sum();
  const auto by_rank = at::stack({squares.sum(), finite}).repeat({shards.layout().ranks(), 1});
  shards.fill(by_rank.unbind(), "the other ranks' norms");
  const at::Tensor norm = by_rank.select(1, 0).sum().sqrt();
  factor_ = at::ones_like(norm);
  if (max_norm) factor_ = (factor_ * *max_norm / (norm + kClipEpsilon)).clamp_max(1);
  factor_.masked_fill_(norm.isfinite().logical_not(), std::nan(""));
  outcome_ = at::empty({2}, at::TensorOptions(at::kDouble).pinned_memory(true));
  outcome_.copy_(at::stack({norm, by_rank.select(1, 1).min()}), /*non_blocking=*/true);
  arrived_ = StreamPoint(shards.store().device());
}

GradientNorm AsyncNorm::get() const {
  await(arrived_, alarm_);
  const auto* outcome = outcome_.const_data_ptr<double>();
  if (std::isfinite(outcome[0])) return {outcome[0]};
  return {outcome[0],
          parameters_[std::min(static_cast<size_t>(outcome[1]), parameters_.size() - 1)]};
}

}  // namespace aliquot
