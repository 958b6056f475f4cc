#pragma once

#include <unordered_map>

#include "internals/tensors.h"

namespace aliquot {

/// A record for each staged storage: the model's buffers, and what staged operators have made or
/// written. A record outlasts its run, since a program may keep a tensor for the next.
class StorageRecords {
 public:
  struct Entry {
    /// Held so that no other storage gets its address.
    WeakStorage storage;
    /// The last run that made or wrote the storage, its number in that run, and the writing stage.
    int64_t run = -1;
    int number = -1;
    int writer = -1;
    /// The run in which this rank skipped the operator that made the storage.
    int64_t made_in = -1;
    /// This rank's copy is a placeholder or is stale, so a read must fetch it first.
    bool absent = false;
    /// A module's buffer, or other state that outlasts runs. Only its writing stage may read it.
    bool buffer = false;
    /// Whether an operator of this rank has read, or written, it since buffers were last broadcast.
    bool read_here = false;
    bool written_here = false;
  };

  Entry* find(StorageId address) {
    const auto found = entries_.find(address);
    return found == entries_.end() ? nullptr : &found->second;
  }

  Entry& add(const c10::Storage& storage) {
    return entries_.emplace(storage_id(storage), Entry{storage.getWeakStorageImpl()}).first->second;
  }

  /// Forgets the storages that have been freed, and gives the new run's number.
  int64_t begin_run() {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
    return runs_++;
  }

 private:
  std::unordered_map<StorageId, Entry> entries_;
  int64_t runs_ = 0;
};

}  // namespace aliquot
