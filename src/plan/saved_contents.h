#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

namespace aliquot {

/// Copies of the real tensors that a planned pass saves for backward, one for all that are equal.
/// A plan's activations are zeros, so each layer saves the same masks and indices.
class SavedContents {
 public:
  /// The bytes of `storage`, which nothing may write.
  at::Tensor share(const c10::Storage& storage);

 private:
  std::unordered_multimap<size_t, at::Tensor> copies_;
};

}  // namespace aliquot
