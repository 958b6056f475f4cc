#pragma once

#include <ATen/core/Tensor.h>

#include "activations/limits.h"
#include "memory/tier.h"
#include "solver/trace.h"
#include "tiles/tiler.h"

namespace aliquot {

class ShardedParams;

struct PassProfile {
  Trace trace;
  /// The most that the process held beside the pass's tensors and what `engine_bytes` gave.
  int64_t other_bytes = 0;
  /// How many of its operators were divided. The trace leaves out the workspace for their tiles.
  int64_t divided = 0;
};

struct ProfileSubject {
  ShardedParams& params;
  /// Runs the model's forward pass.
  std::function<at::Tensor()> loss;
  std::function<int64_t()> engine_bytes;
  /// Where saved tensors may wait. May be null.
  Tier* tier = nullptr;
  /// The buffers and the example's tensors, which raw kernels might write.
  std::vector<at::Tensor> lasting = {};
  /// May be null.
  tiles::Tiler* tiler = nullptr;
  tiles::Trigger trigger = tiles::Trigger::kMeasure;
  /// Tiles are evicted to keep within these. With `gives_up`, the run ends if it cannot.
  MemoryLimits limits = {};
  bool gives_up = false;
};

/// The budget's profiler: traces a dry run, forward and backward, in less memory than any plan
/// would take, or throws. Leaves all tensors but the weights, and the random state, as they were.
///
/// The operators really run, so any model can be measured and scratch space is counted. But what
/// they save is thrown away, and backward is given zeros in its place: its gradients mean nothing,
/// and are dropped. If backward cannot do with zeros, it is measured again with the real values.
///
/// Empty if it has given up.
std::optional<PassProfile> profile_dry_run(const ProfileSubject& subject);

}  // namespace aliquot
