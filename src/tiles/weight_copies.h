#pragma once

#include "dispatch/call.h"
#include "graph/storage_map.h"

namespace aliquot::tiles {

/// The weights of one model that a call is given, or that tensors it is given stand for.
struct WeightUse {
  /// Of the first.
  int parameter = 0;
  /// The elements of the largest, and of all.
  int64_t largest = 0;
  int64_t total = 0;
};

/// The tensors that stand for a model's weights, as a cast, scaled or concatenated one does. Not
/// thread-safe.
class WeightCopies {
 public:
  /// Empty if `call` has neither a weight of `params` nor such a tensor.
  std::optional<WeightUse> use_by(const Call& call, const ShardedParams* params);
  /// Notes a result of that call, if it has as many elements as those weights.
  void add(const at::Tensor& result, const WeightUse& use);

 private:
  StorageMap<int> parameters_;
  size_t next_sweep_ = 0;
};

}  // namespace aliquot::tiles
