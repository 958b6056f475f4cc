#pragma once

#include "plan/model_trace.h"

namespace aliquot {

/// How much of a traced step the first tensor-parallel rank, which has the most, computes and
/// holds. Every operator is assumed to have a sharding rule, so that nothing is gathered.
struct TensorShares {
  /// By call: the fraction of its work.
  std::vector<double> calls;
  /// By value: the fraction of its bytes.
  std::vector<double> values;
  /// By forward call: the bytes that it all-reduces.
  std::vector<int64_t> summed_forward;
  /// By forward call: the bytes that its backward all-reduces. An all-gather counts half.
  std::vector<int64_t> summed_backward;
};

TensorShares shares_of(const ModelTrace& model, const std::vector<Split>& splits);

}  // namespace aliquot
