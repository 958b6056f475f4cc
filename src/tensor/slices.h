// ZeRO-R's partitioned activations: of a tensor that all tensor-parallel ranks have and that cannot
// be recomputed, each keeps one slice.
#pragma once

#include <mutex>

#include "comm/mesh.h"

namespace aliquot {

/// Ranks may choose differently what to recompute, so each fetches the others' slices by itself.
class Slices {
 public:
  explicit Slices(std::shared_ptr<Mesh> mesh);

  /// All ranks call it right after the collective that gave `whole`; it does not wait. Recomputing
  /// then keeps only this rank's slice, which is on offer while the result lives.
  std::shared_ptr<void> divide(const at::Tensor& whole);

  /// Gives the slices that this rank is done with. Another may lag and still fetch them, so the
  /// caller holds the result until the collective is over.
  [[nodiscard]] std::vector<std::shared_ptr<void>> before_collective();

 private:
  class Divided;
  /// What may outlive this.
  struct Shared {
    std::mutex mutex;
    std::vector<std::shared_ptr<void>> retired;
    std::atomic<int64_t> collectives = 0;
  };

  std::shared_ptr<Mesh> mesh_;
  /// The same on all ranks, as they prepare their models in one order.
  int64_t model_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace aliquot
