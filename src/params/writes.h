#pragma once

#include "params/sharded_params.h"

namespace aliquot {

/// An argument of an operator that is a prepared parameter, or a view of one.
struct WeightUse {
  std::shared_ptr<ShardedParams> params;
  int parameter = 0;
  at::Tensor tensor;
  bool written = false;
  /// Set if the tensor lies in that copy, and not in the local tensor.
  std::shared_ptr<MaterializedWeight> whole = nullptr;

  WriteBuffer* write_buffer() const {
    return whole ? &whole->buffer : params->weights().edits().find(parameter);
  }
};

/// The arguments of an in-place foreach operator, for each index of its lists alone. Empty for any
/// other call.
std::vector<torch::jit::Stack> foreach_items(const Call& call);

/// Runs an in-place foreach operator as one call for each index of its lists, so that each weight
/// is written in its own precision. False, with nothing done, for any other call.
bool split_foreach(Call& call);

/// Runs an in-place operator on fp32 master weights instead of their 16-bit roundings, so that
/// loading fp32 weights loses nothing and a small change is not rounded away. The written `uses`
/// must have write buffers. False, with nothing done, unless all that it writes has master weights.
bool write_exactly(Call& call, c10::ArrayRef<WeightUse> uses);

}  // namespace aliquot
