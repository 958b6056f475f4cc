// ZeRO-R's partitioned activations: of a tensor that all tensor-parallel ranks have and that cannot
// be recomputed, each keeps one slice.
#pragma once

#include <mutex>

#include "comm/mesh.h"

namespace aliquot {

/// One model's partitioned activations. Ranks may choose differently what to recompute, so they
/// read each other's slices by one-sided gets. Accelerators all-gather one that all want at once.
class PartitionedActivations : public std::enable_shared_from_this<PartitionedActivations> {
 public:
  explicit PartitionedActivations(std::shared_ptr<Mesh> mesh) : mesh_(std::move(mesh)) {}

  /// All ranks call this right after the collective that gave `whole`; it does not wait.
  /// Recomputing then keeps only this rank's slice, which is exposed while the result lives.
  std::shared_ptr<void> partition(const at::Tensor& whole);

  /// The caller holds the result over the collective. The slices that this rank is done with stay
  /// until all ranks have come to that, as one that lags may still get them.
  [[nodiscard]] std::shared_ptr<void> before_collective();

 private:
  class Partitioned;

  static inline std::atomic<int64_t> models_ = 0;
  std::shared_ptr<Mesh> mesh_;
  /// The model's index in P2P keys. Equal on all ranks, as they prepare their models in one order.
  int64_t model_ = models_++;
  std::atomic<int64_t> collectives_ = 0;
  std::mutex mutex_;
  std::vector<std::shared_ptr<void>> retired_;
  /// Retired slices, each lot with the request that shows when all ranks are past them, or null.
  std::deque<std::pair<Sequencer::WorkHandle, std::vector<std::shared_ptr<void>>>> leaving_;
};

}  // namespace aliquot
