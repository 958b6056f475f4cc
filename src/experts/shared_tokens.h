#pragma once

#include "tiles/local_tensor.h"

namespace aliquot {

/// Takes rows of tokens out of context parallelism and back, in ways that autograd sees.
///
/// Every other weight gets a sample's whole gradient on each rank that shares the sample, and ZeRO
/// takes the mean. An expert gets each token once, so the gradients in between count as many times.
class SharedTokens {
 public:
  /// Each rank takes all rows.
  SharedTokens() = default;
  /// Each rank takes those that it has of `rows`; or all, unless that is split by rows.
  explicit SharedTokens(const at::Tensor& rows);

  bool is_split() const { return !split_.is_whole(); }
  /// Collective if the tensor is shared. Otherwise, and without a split, it gives `rows` itself.
  at::Tensor take(const at::Tensor& rows) const;
  at::Tensor give_back(const at::Tensor& own) const;

 private:
  std::shared_ptr<tiles::Workspace> workspace_;
  Split split_;
};

/// The same values in ordinary memory.
at::Tensor ordinary(const at::Tensor& tensor);

}  // namespace aliquot
