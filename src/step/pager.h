// [Note: paging]
// An unfused optimizer keeps its state in ordinary tensors, so that state is offloaded by storage.
// A storage that is *paged out* keeps its identity and its views, but it is locked and its bytes
// are in the optimizer's tier. Whoever runs the optimizer's code says which tensors are about to be
// used. Those are paged in, and the least recently used make room for them.
#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "internals/storage.h"
#include "shard/shard_store.h"

namespace aliquot {

/// Keeps at most about `capacity` bytes of its storages on the device; see [Note: paging]. It keeps
/// no storage alive, and ignores tensors that it does not have. For the training thread.
class Pager {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// Writes a storage's values to a tensor of its bytes.
  using Source = std::function<void(const at::Tensor&)>;

  Pager(const ShardStore& store, int64_t capacity) : store_(store), capacity_(capacity) {}
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;

  /// Whether the optimizer's state is offloaded. If not, the pager takes nothing.
  bool is_on() const { return store_.is_offloaded(StateKind::kFirstMoment); }
  int64_t capacity() const { return capacity_; }
  /// Whether a storage of this size is worth paging.
  bool takes(int64_t bytes) const;
  bool has(const at::Tensor& tensor) const { return pages_.contains(storage_id(tensor)); }

  /// Takes the storages of those `tensors` that are dense, on the device and large enough.
  void add(const Tensors& tensors, Kind kind);
  /// A storage that is paged out, and read from `source` until it is written to.
  c10::Storage add_unread(int64_t bytes, Source source);
  /// The storage is no longer the pager's. If it is paged out, its values are lost.
  void forget(const at::Tensor& tensor) { erase(storage_id(tensor)); }

  /// The tensors have their data until the next call that is not const.
  void use(const Tensors& read, const Tensors& written = {});
  /// The tensors have their data, and may be written, until `settle`.
  void pin(const Tensors& tensors);
  /// Reads the storages that still depend on their sources, which may then change.
  void detach_sources();
  /// After the optimizer's code. Pages out `state`, and what was state before. Any other storage is
  /// paged in and forgotten, as the program has it.
  void settle(const Tensors& state);

  /// A copy on the CPU, with the same strides, which takes none of the device's memory. The pager
  /// must have the tensor, and have settled.
  at::Tensor copy_to_cpu(const at::Tensor& tensor) const;

 private:
  struct Page {
    WeakStorage storage;
    Kind kind;
    /// The values, unless they are `dirty`, are in `allocation` or else come from `source`.
    Source source = nullptr;
    std::unique_ptr<Allocation> allocation = nullptr;
    int64_t allocated = 0;
    /// Set while it is paged in, as is its place in `resident_`.
    Ledger::Entry entry = nullptr;
    std::list<StorageId>::iterator place = {};
    bool dirty = false;
    bool pinned = false;
    bool is_state = false;
    /// The value of `clock_` when it was last asked for.
    int64_t used = 0;
  };
  /// By kind and size.
  using Spares = std::multimap<std::pair<Kind, int64_t>, std::unique_ptr<Allocation>>;

  void mark_resident(Page& page, const c10::Storage& storage);
  void page_in(Page& page, const c10::Storage& storage);
  void page_out(Page& page, const c10::Storage& storage);
  /// Pages out what was not just asked for, until `bytes` more would fit.
  void make_room(int64_t bytes);
  void allocate_in_tier(Page& page, int64_t bytes);
  void keep_as_spare(Page& page);
  void erase(StorageId storage);
  /// Erases the pages of freed storages, and gives the other storages.
  std::vector<c10::Storage> sweep();

  const ShardStore& store_;
  int64_t capacity_;
  std::unordered_map<StorageId, Page> pages_;
  /// The least recently used first.
  std::list<StorageId> resident_;
  int64_t clock_ = 0;
  /// Pinning memory is slow, so what was freed since the last `settle`, and before it, is reused.
  Spares spares_;
  Spares old_spares_;
};

}  // namespace aliquot
