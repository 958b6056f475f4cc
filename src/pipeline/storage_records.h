#pragma once

#include "graph/storage_map.h"

namespace aliquot {

/// A staged storage: one of the model's buffers, or what a staged operator has made or written.
struct StorageRecord {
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

/// A record outlasts its run, since a program may keep a tensor for the next.
using StorageRecords = StorageMap<StorageRecord>;

}  // namespace aliquot
