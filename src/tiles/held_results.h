#pragma once

#include "graph/storage_map.h"

namespace aliquot::tiles {

/// The results of training passes that the program, or autograd's list of gradients, still holds.
/// It follows tensor objects, as a storage also lives while it is saved or is being swapped out. So
/// its figures are the same in every run. Not thread-safe.
class HeldResults {
 public:
  /// `result` takes the place of any earlier tensor over its storage.
  void add(const at::Tensor& result, bool tiled);
  /// The size of the ordinary ones.
  int64_t bytes();
  /// Tiled ones count while they are saved too, as they are never swapped.
  bool any_tiled() const;

 private:
  struct Entry {
    WeakTensor tensor;
    /// 0 if it is tiled.
    int64_t bytes = 0;
  };

  void forget_dropped();

  StorageMap<Entry> entries_;
  size_t next_sweep_ = 0;
};

}  // namespace aliquot::tiles
