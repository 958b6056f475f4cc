#pragma once

#include <cmath>

#include "shard/shards.h"

namespace aliquot {

struct GradientNorm {
  double value = 0;
  /// The first parameter whose gradient is not finite, or -1.
  int first_not_finite = -1;

  auto fields() { return std::tie(value, first_not_finite); }
};

/// Collective, once the gradients are summed. The same bits on every rank, with each element
/// counted once however many ranks hold it.
inline GradientNorm gradient_norm(Shards& shards, const Assembly& assembly,
                                  const std::string& call) {
  GradientNorm own;
  const std::vector<double> squares = shards.reducer().squares();
  for (int parameter = 0; parameter < std::ssize(squares); ++parameter) {
    if (!shards.portion(parameter).counted) continue;
    own.value += squares[parameter];
    if (own.first_not_finite < 0 && !std::isfinite(own.value)) own.first_not_finite = parameter;
  }
  GradientNorm total;
  for (const GradientNorm& of_rank : shards.meet(assembly, call, own)) {
    total.value += of_rank.value;
    if (total.first_not_finite < 0 ||
        (of_rank.first_not_finite >= 0 && of_rank.first_not_finite < total.first_not_finite)) {
      total.first_not_finite = of_rank.first_not_finite;
    }
  }
  total.value = std::sqrt(total.value);
  return total;
}

/// As torch.nn.utils.clip_grad_norm_ has it.
inline double clip_factor(double norm, double max_norm) {
  return std::min(1.0, max_norm / (norm + 1e-6));
}

}  // namespace aliquot
