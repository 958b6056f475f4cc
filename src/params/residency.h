#pragma once

#include <atomic>

#include "base/fair_mutex.h"
#include "internals/backward.h"
#include "params/fetcher.h"
#include "params/weight_tensors.h"

namespace aliquot {

class ShardedParams;

/// Decides what memory each local tensor's storage points to, and whether it may be read. The
/// storage stays the same, so views of a parameter follow it.
///
/// Weights that are sharded, offloaded or all-gathered in the background are *guarded*: their
/// storages are locked except between `unshard` and `reshard`, even in shared memory, so that code
/// which bypasses the dispatcher fails loudly.
///
/// For the training thread, but `unshard`, `reshard`, `withhold` and `redirect` are thread-safe.
class Residency {
 public:
  explicit Residency(const WeightTensors& tensors);
  ~Residency();

  /// Tags the local tensor's `storage`, and points it to a write `buffer`, or else to the shards.
  void attach(int parameter, c10::Storage storage, const std::weak_ptr<ShardedParams>& owner,
              const at::Tensor& buffer = {});
  /// Leaves the storage to the program.
  void detach(int parameter) { slots_[parameter].storage = {}; }
  const c10::Storage& storage(int parameter) const { return slots_[parameter].storage; }
  bool is_guarded() const { return guarded_; }
  /// What to tell code that reads a guarded weight's memory directly.
  std::string refusal(int parameter) const;

  /// Makes the weight readable until `reshard`, and all-gathers its unit if need be. Calls nest.
  /// Of experts, only the elements from the first of `view` to its last are, if that is given.
  void unshard(int parameter, bool counts_as_use = true, const at::Tensor& view = {});
  void reshard(int parameter);
  bool any_in_use() const;
  bool is_in_use(int parameter) const { return slots_[parameter].users > 0; }
  /// Counts a use by a region that may take a pointer, and gives how many there have been.
  uint64_t count_raw_use(int parameter) { return ++slots_[parameter].raw_uses; }

  /// Units larger than `bytes`, each of which is one parameter, are *tiled*: operators read their
  /// rows from the shards, and their gradients are reduce-scattered a bucket at a time.
  void tile_units_over(int64_t bytes);
  bool has_tiled_gradient(int parameter) const;
  /// Whether it is tiled and has no memory now.
  bool is_tiled(int parameter) const;
  /// Whether it has no memory now, and no edits that the shards lack.
  bool is_sharded(int parameter) const { return slots_[parameter].state == State::kSharded; }
  /// Some consecutive elements of such a weight.
  at::Tensor read_tile(int parameter, Range elements);

  /// Whether an operator has used the weight since the last step or merge of its edits.
  bool was_used(int parameter) const { return slots_[parameter].used; }
  void forget_use(int parameter) { slots_[parameter].used = false; }
  void forget_uses() {
    for (Slot& slot : slots_) slot.used = false;
  }

  /// While a weight is withheld, the optimizer in backward may be updating it, and any use throws.
  void withhold(int parameter, bool withheld);
  bool is_withheld(int parameter) const { return slots_[parameter].withheld; }
  void require_available(int parameter) const {
    if (slots_[parameter].withheld) fail(withheld_refusal(parameter));
  }

  /// Points the storage to a write buffer, or back to the shards if `buffer` is undefined.
  void redirect(int parameter, const at::Tensor& buffer);
  /// The shards have changed, so gathered units are out of date.
  void invalidate();
  /// Collective, outside any operator, and before there is a gradient or a moment. Moves the
  /// weights and their low bits a bucket at a time, to the device or a tier that the store has.
  void relocate(Locations locations);
  /// Until it is called with false, every unit that is gathered is kept. While a weight is in use
  /// it does not begin, and it ends once none is. Gives whether it changed anything.
  bool keep_gathered(bool keep);
  /// Null where weights are never all-gathered or read from a tier.
  const Fetcher* fetcher() const { return fetcher_.get(); }

 private:
  enum class State : uint8_t {
    /// The storage's memory, if it has any, is out of date.
    kSharded,
    /// The storage points to a gathered unit, until the last `reshard`.
    kUnsharded,
    /// The storage points into the shards, all of which this process has mapped.
    kResident,
    /// The storage points to a write buffer.
    kBuffered,
  };
  struct Slot {
    c10::Storage storage;
    State state = State::kSharded;
    /// The start of the gathered unit that the storage last pointed into, if it still does.
    const void* unit = nullptr;
    /// For experts that are unsharded: which elements are, and the memory of those that were
    /// before.
    Range elements = {};
    std::vector<at::Tensor> memory = {};
    /// Atomic, as a weight that is not guarded is used without the mutex.
    std::atomic<int> users = 0;
    std::atomic<uint64_t> raw_uses = 0;
    std::atomic<bool> used = false;
    std::atomic<bool> withheld = false;
  };

  bool overlaps() const { return tensors_.shards().store().policy().overlap_param_gather; }
  void follow_store();
  /// Lets go of the gathered units that storages still point to.
  void leave_gathered_units();
  void gather(int parameter);
  void gather_experts(int parameter, const at::Tensor& view);
  /// Whether the weight's storage cannot simply point into the shards.
  bool is_fetched(int parameter) const;
  /// "parameter 'x' is sharded".
  std::string absence(int parameter) const;
  std::string withheld_refusal(int parameter) const;

  const WeightTensors& tensors_;
  bool guarded_ = false;
  bool offloaded_ = false;
  int64_t tiled_over_ = INT64_MAX;
  std::unique_ptr<Fetcher> fetcher_;
  /// The usual one, while `fetcher_` keeps all.
  std::unique_ptr<Fetcher> set_aside_;
  bool stops_keeping_ = false;
  std::weak_ptr<ShardedParams> owner_;
  FairMutex mutex_;
  std::vector<Slot> slots_;
  BackwardEnd backward_end_;
};

}  // namespace aliquot
