#pragma once

#include "graph/storage_map.h"

namespace aliquot::tiles {

/// The results of one pass that the program, or autograd's list of gradients, still holds. In
/// training it follows tensor objects, as a storage also lives while it is saved or is being
/// swapped out, for a time that differs between runs. Not thread-safe.
class HeldResults {
 public:
  /// One that is never `swapped` counts for as long as its storage lives.
  void add(const at::Tensor& result, bool tiled, bool swapped);
  /// If the storage of `alias` is counted, it counts while that tensor lives too.
  void add_alias(const at::Tensor& alias);
  void clear() { entries_.clear(); }

  /// The size of the ordinary ones.
  int64_t bytes();
  bool any_tiled() const;

 private:
  struct Entry {
    int64_t bytes = 0;
    bool tiled = false;
    /// Empty if the storage's own life counts.
    std::vector<WeakTensor> tensors = {};
  };

  void forget_dropped();

  StorageMap<Entry> entries_;
  size_t next_sweep_ = 0;
};

}  // namespace aliquot::tiles
