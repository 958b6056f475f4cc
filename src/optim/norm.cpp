#include "optim/norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numeric>

namespace aliquot {
namespace {

constexpr double kClipEpsilon = 1e-6;

/// This rank's terms of AsyncNorm's outcome, on the device.
at::Tensor terms_of_norm(Shards& shards) {
  const auto& parameters = shards.layout().parameters();
  const auto options = at::TensorOptions(at::kDouble).device(shards.store().device());
  // By parameter: where its spans start in `spans`, and at the end their number.
  const at::Tensor starts =
      at::empty({std::ssize(parameters) + 1}, at::TensorOptions(at::kLong).pinned_memory(true));
  auto* start = starts.data_ptr<int64_t>();
  std::vector<int> spans;
  for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
    start[parameter] = std::ssize(spans);
    if (!shards.reducer().has(parameter) || !shards.local_shard(parameter).counted) continue;
    spans.insert(spans.end(), parameters[parameter].spans.begin(),
                 parameters[parameter].spans.end());
  }
  start[parameters.size()] = std::ssize(spans);
  if (spans.empty()) return at::zeros({starts.numel()}, options);
  const at::Tensor squares = shards.reducer().squares_on_device(spans);
  const at::Tensor finite = squares.isfinite().cumprod(0, at::kLong).sum();
  const at::Tensor passed = starts.to(options.device(), /*non_blocking=*/true).le(finite);
  const at::Tensor first = passed.slice(0, 0, -1).ne(passed.slice(0, 1));
  return at::cat({squares.sum(0, true), first.to(at::kDouble)});
}

}  // namespace

AllReduce all_reduce_among(Shards& shards, const Communicator& ranks, std::string call) {
  return [&shards, &ranks, call = std::move(call)](const std::vector<double>& terms) {
    return shards.all_reduce_numbers(ranks, call, terms);
  };
}

GradientNorm gradient_norm(Shards& shards, const AllReduce& all_reduce) {
  std::vector<double> squares = shards.reducer().squares();
  for (int parameter = 0; parameter < std::ssize(squares); ++parameter) {
    if (!shards.local_shard(parameter).counted) squares[parameter] = 0;
  }
  const double total = all_reduce({std::accumulate(squares.begin(), squares.end(), 0.0)}).front();
  if (std::isfinite(total)) return {std::sqrt(total)};
  squares = all_reduce(squares);
  int first = 0;
  for (double sum = 0; first + 1 < std::ssize(squares) && std::isfinite(sum += squares[first]);)
    ++first;
  return {std::sqrt(total), first};
}

double clip_factor(const GradientNorm& norm, std::optional<double> max_norm) {
  if (!max_norm || norm.first_not_finite >= 0) return 1;
  return std::min(1.0, *max_norm / (norm.value + kClipEpsilon));
}

AsyncNorm::AsyncNorm(Shards& shards, std::optional<double> max_norm)
    : alarm_(shards.communicator().sequencer().alarm()) {
  at::Tensor sums = terms_of_norm(shards);
  const Mesh& mesh = shards.mesh();
  if (mesh.step_group().size() > shards.communicator().size()) {
    sums = mesh.step_group().all_reduce(sums, "the gradients' norm");
  } else if (shards.communicator().size() > 1) {
    shards.run_together("the other ranks' norms",
                        [&shards, sums] { shards.transport().all_reduce(sums, sums); });
  }
  const at::Tensor norm = sums[0].sqrt();
  factor_ = at::ones_like(norm);
  if (max_norm) factor_ = (factor_ * *max_norm / (norm + kClipEpsilon)).clamp_max(1);
  factor_.masked_fill_(norm.isfinite().logical_not(), std::nan(""));
  outcome_ = at::empty(sums.sizes(), at::TensorOptions(at::kDouble).pinned_memory(true));
  outcome_.copy_(sums, /*non_blocking=*/true);
  arrived_ = StreamPoint(shards.store().device());
}

GradientNorm AsyncNorm::get() const {
  await(arrived_, alarm_);
  const std::span outcome(outcome_.const_data_ptr<double>(), outcome_.numel());
  if (std::isfinite(outcome[0])) return {std::sqrt(outcome[0])};
  // If every rank's sum was finite, the last parameter takes the blame.
  const auto first =
      std::find_if(outcome.begin() + 1, outcome.end() - 1, [](double n) { return n > 0; });
  return {std::sqrt(outcome[0]), static_cast<int>(first - outcome.begin() - 1)};
}

}  // namespace aliquot
