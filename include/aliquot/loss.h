#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace aliquot {

/// What a loss function gives for one micro-batch: a mean, or a sum and how many terms it has.
struct Loss {
  /// Implicit, so that a loss function may return a plain tensor.
  Loss(at::Tensor mean) : value(std::move(mean)) {}
  Loss(at::Tensor sum, double count) : value(std::move(sum)), count(count) {}

  at::Tensor value;
  std::optional<double> count;
};

}  // namespace aliquot
