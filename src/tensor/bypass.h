// An operator that runs on a local shard takes its gradient straight to that shard, bypassing the
// history of the full tensor that the program knows. Autograd must still find the full tensor in
// the graph, and give it its full gradient where one is asked for.
#pragma once

#include "tensor/sharded_tensor.h"

namespace aliquot {

/// `part` is the local shard of `whole`, by `split`. The result's gradient goes to `part`; or, if
/// `whole` or what it views has a hook by then, or is among the `inputs=` of the backward pass, it
/// is all-gathered and goes to `whole`.
at::Tensor part_in_place_of(const at::Tensor& whole, const at::Tensor& part, const Split& split,
                            const std::shared_ptr<TensorParallelGroup>& tp_group);

/// Whether a local shard's gradient may bypass `node`, as it does views. Such nodes save nothing.
bool may_be_bypassed(Node& node);

}  // namespace aliquot
