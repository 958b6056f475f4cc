#pragma once

#include <set>

#include "shard/shard_store.h"

namespace aliquot {

/// This rank's master weights as they were before the first edit since they were last updated.
///
/// A program that swaps other weights in, and later puts its own back, has only their 16-bit
/// roundings to put back. The backup supplies the low bits that those lack. For the training
/// thread, inside a collective call.
class MasterBackup {
 public:
  /// A model that is not trained has no small updates to lose, and gets no backup.
  MasterBackup(ShardStore& store, bool trained) : store_(store), trained_(trained) {}

  /// Backs up a parameter that has no backup yet, before an edit is written to the shards.
  void keep(int parameter);
  /// Whether all of this rank's elements have their old rounding again.
  bool matches(int parameter);
  /// After an edit of rounded values, gives elements that have their old rounding their old master.
  /// Unless `all_match` on all ranks, an element that has low bits from another edit keeps them.
  void restore(int parameter, bool all_match);
  void forget(const std::vector<int>& parameters);

 private:
  /// Calls `use(backup, current)` on this rank's pieces of a parameter, if it has a backup.
  void for_each_piece(int parameter, Access backup, Access current,
                      const std::function<void(const Values&, const Values&)>& use);

  ShardStore& store_;
  bool trained_;
  std::set<int> kept_;
};

}  // namespace aliquot
