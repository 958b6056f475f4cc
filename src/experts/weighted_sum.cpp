#include "experts/weighted_sum.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <cmath>

#include "experts/generators.h"
#include "experts/shared_tokens.h"
#include "internals/keys.h"

namespace aliquot {

std::optional<bool> scales_by_weights(const RunOneExpert& run, const at::Tensor& like_tokens,
                                      const at::Tensor& like_weights) {
  // Enough for dropout, or a limit on an expert's tokens, to show.
  constexpr int64_t kRows = 32;
  constexpr double kTolerance = 0.03;
  const at::NoGradGuard no_grad;
  const at::Device device = like_tokens.device();
  const BorrowedGenerators restored(device);
  at::Tensor tokens;
  at::Tensor weights;
  {
    const Unintercepted plain;
    tokens = at::arange(like_tokens.size(-1), at::kFloat).add(1).sin().repeat({kRows, 1});
    tokens = tokens.to(device, like_tokens.scalar_type());
    // A negative one shows an activation after the sum.
    weights = at::ones({kRows, 1}, at::kFloat);
    weights[kRows - 1].fill_(-0.5);
    weights = weights.to(device, like_weights.scalar_type());
  }
  const at::Tensor result = ordinary(run(tokens, weights));
  if (result.sizes() != tokens.sizes() || result.dtype() != tokens.dtype()) return false;
  const Unintercepted plain;
  const at::Tensor unweighted = result.to(at::kFloat) / weights.to(at::kFloat);
  const auto largest = unweighted.abs().max().item<double>();
  if (!(largest > 0) || !std::isfinite(largest)) return std::nullopt;
  return (unweighted - unweighted[0]).abs().max().item<double>() <= kTolerance * largest;
}

}  // namespace aliquot
