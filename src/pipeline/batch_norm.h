#pragma once

#include <unordered_map>

#include "dispatch/layer.h"
#include "internals/tensors.h"
#include "memory/named_tensors.h"

namespace aliquot {

/// GPipe's rule for batch normalisation, for one step. Each micro-batch is normalised by its own
/// statistics, and the running ones move once, towards those of all the micro-batches together.
class WholeBatchStatistics final : public Layer {
 public:
  explicit WholeBatchStatistics(const NamedTensors& buffers);

  void run(Call& call, const Next& next) override;
  void commit();

 private:
  struct RunningMoments {
    at::Tensor running_mean;
    at::Tensor running_variance;
    double momentum = 0;
    double count = 0;
    at::Tensor mean = {};
    /// The sum of squared differences from `mean`.
    at::Tensor squares = {};
  };

  void normalise(Call& call, const Next& next);

  /// Whether each `num_batches_tracked` has been incremented in this step.
  std::unordered_map<StorageId, bool> counters_;
  std::unordered_map<TensorId, RunningMoments> moments_;
};

}  // namespace aliquot
