#pragma once

#include "shard/shards.h"

namespace aliquot {

struct GradientNorm {
  double value = 0;
  /// The first parameter whose gradient is not finite, or -1.
  int first_not_finite = -1;
};

/// Collective over the ranks that step together: sums their numbers, to the same bits on each.
using AllReduce = std::function<std::vector<double>(const std::vector<double>&)>;

/// At sync points of `ranks`, which must outlive it.
AllReduce all_reduce_among(Shards& shards, const Communicator& ranks, std::string call);

/// Collective, once the gradients are reduced. The same bits on every rank, with each element
/// counted once however many ranks hold it.
GradientNorm gradient_norm(Shards& shards, const AllReduce& all_reduce);

/// As torch.nn.utils.clip_grad_norm_ has it. 1 without a `max_norm`, or if the norm is not finite.
double clip_factor(const GradientNorm& norm, std::optional<double> max_norm);

/// The gradient norm and the clip factor, computed on an accelerator while the host goes on.
class AsyncNorm {
 public:
  /// Collective over the step group, once the gradients are reduced. Nothing may be offloaded.
  AsyncNorm(Shards& shards, std::optional<double> max_norm);

  /// On the device: the clip factor, or NaN if the norm is not finite.
  const at::Tensor& factor() const { return factor_; }
  /// Waits until the device has got that far, or the job fails. Thread-safe.
  GradientNorm get() const;

 private:
  const Alarm& alarm_;
  at::Tensor factor_;
  /// Pinned: the sum of squares; then by parameter, on how many ranks it is the first not finite.
  at::Tensor outcome_;
  StreamPoint arrived_{at::kCPU};
};

}  // namespace aliquot
