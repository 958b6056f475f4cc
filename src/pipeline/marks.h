#pragma once

#include "graph/operands.h"
#include "internals/tensors.h"

namespace aliquot {

/// The storages that are staged: the model's buffers, and what staged operators have made or
/// written. A mark outlasts its run, since a program may keep a tensor for the next.
class Marks {
 public:
  struct Mark {
    /// Keeps the address from being used again.
    WeakStorage storage;
    /// The last run that made or wrote it, its number in that, and the stage that did so.
    int64_t run = -1;
    int number = -1;
    int writer = -1;
    /// The run in which this rank passed over its making.
    int64_t made_in = -1;
    /// This rank does not have the numbers that it should.
    bool absent = false;
    /// One of the model's, or other state that outlasts runs. Only its writer may read it.
    bool buffer = false;
    /// By an operator that this rank ran, since the buffers were last shared.
    bool read_here = false;
    bool written_here = false;
  };

  Mark* find(StorageId address) {
    const auto found = marks_.find(address);
    return found == marks_.end() ? nullptr : &found->second;
  }

  Mark& add(const c10::Storage& storage) {
    return marks_.try_emplace(storage_id(storage), Mark{storage.getWeakStorageImpl()})
        .first->second;
  }

  /// Forgets the storages that have gone, and gives the run's number.
  int64_t begin_run() {
    std::erase_if(marks_, [](const auto& entry) { return entry.second.storage.expired(); });
    return runs_++;
  }

 private:
  std::unordered_map<StorageId, Mark> marks_;
  int64_t runs_ = 0;
};

}  // namespace aliquot
