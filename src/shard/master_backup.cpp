#include "shard/master_backup.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

namespace aliquot {

void MasterBackup::keep(int parameter) {
  const int unit = store_.layout().parameters()[parameter].unit;
  if (!trained_ || !store_.has(StateKind::kWeightsLowBits, unit) || !kept_.insert(parameter).second)
    return;
  store_.ensure(StateKind::kBackup, unit);
  store_.ensure(StateKind::kBackupLowBits, unit);
  for_each_piece(parameter, Access::kWrite, Access::kRead, [](auto& backup, auto& current) {
    backup.stored.copy_(current.stored);
    backup.low_bits.copy_(current.low_bits);
  });
}

bool MasterBackup::matches(int parameter) {
  bool all = true;
  for_each_piece(parameter, Access::kRead, Access::kRead, [&](auto& backup, auto& current) {
    all = all && current.stored.equal(backup.stored);
  });
  return all;
}

void MasterBackup::restore(int parameter, bool all_match) {
  for_each_piece(parameter, Access::kRead, Access::kUpdate, [&](auto& backup, auto& current) {
    at::Tensor back = current.stored == backup.stored;
    if (!all_match) back &= widen(current) == current.stored;
    current.low_bits.copy_(at::where(back, backup.low_bits, current.low_bits));
  });
}

void MasterBackup::forget(const std::vector<int>& parameters) {
  const auto& entries = store_.layout().parameters();
  std::set<int> unused;
  for (const int parameter : parameters) {
    if (kept_.erase(parameter) > 0) unused.insert(entries[parameter].unit);
  }
  if (unused.empty()) return;
  for (const int parameter : kept_) unused.erase(entries[parameter].unit);
  store_.finish_writes();
  for (const int unit : unused) {
    store_.release(StateKind::kBackup, unit);
    store_.release(StateKind::kBackupLowBits, unit);
  }
}

void MasterBackup::for_each_piece(int parameter, Access backup, Access current,
                                  const std::function<void(const Values&, const Values&)>& use) {
  if (!kept_.contains(parameter)) return;
  for (const ShardStore::Piece& piece : store_.pieces(parameter, store_.policy().optimizer)) {
    use(store_.lease(StateKind::kBackup, true, piece, backup).values(),
        store_.lease_masters(piece, current).values());
  }
}

}  // namespace aliquot
