#include "internals/raw_access.h"

#include <c10/core/impl/COW.h>

#include <map>
#include <mutex>
#include <unordered_map>

#include "base/process_wide.h"
#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {
namespace {

struct WatchedStorage {
  /// Keeps the address from being used again.
  WeakStorage storage;
  bool armed = false;
  bool exposed = false;
  bool keep_contents = false;
  bool since_birth = false;
};

struct StorageWatch final : ProcessState {
  std::unordered_map<StorageId, WatchedStorage> storages;
  size_t next_sweep = 0;
  std::vector<RawAccess> accesses;
  std::atomic<bool> any_storage = false;
  std::atomic<bool> any_access = false;
};

StorageWatch& storage_watch() {
  return process_wide<StorageWatch>();
}

/// Null if it was never watched. The caller locks.
WatchedStorage* find_watched(StorageId address) {
  const auto found = storage_watch().storages.find(address);
  return found == storage_watch().storages.end() ? nullptr : &found->second;
}

/// `before` holds the storage's contents, or is null if the storage itself still does.
void queue_access(c10::Storage storage, c10::Storage before) {
  StorageWatch& watch = storage_watch();
  std::unique_lock lock(watch.mutex);
  WatchedStorage& watched = watch.storages.at(storage_id(storage));
  watched.armed = false;
  watched.exposed = true;
  if (watched.keep_contents && !before) {
    lock.unlock();
    const Unintercepted plain;
    before = whole_storage(storage).clone().storage();
    lock.lock();
  }
  watch.accesses.push_back({std::move(storage), std::move(before)});
  watch.any_access = true;
}

// A trap calls `queue_access` when a writable pointer is asked for. `set_trap` is false if the
// storage cannot have one. `set_trap`, `clear_trap` and `free_dead_traps` need the mutex held.
#if __has_include(<c10/core/StorageMaterializer.h>)

constexpr bool kTrapsHoldMemory = false;

bool set_trap(const c10::Storage& storage) {
  if (storage.unsafeGetStorageImpl()->has_materializer()) return false;
  storage.unsafeGetStorageImpl()->set_materializer([](c10::StorageImpl* accessed) {
    accessed->clear_materializer();
    queue_access(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(accessed), {});
  });
  return true;
}

void clear_trap(const c10::Storage& storage) {
  storage.unsafeGetStorageImpl()->clear_materializer();
}

void free_dead_traps() {}

#else

// Older releases have only copy-on-write. A trap shares the memory with a lazy clone, so that an
// access makes the storage's allocator copy it, and the clone is left with the old contents.
constexpr bool kTrapsHoldMemory = true;

struct CloneTrap {
  WeakStorage storage;
  c10::Storage clone;
};

/// By the address of the data.
auto& clone_traps = *new std::unordered_map<const void*, CloneTrap>();

class TrapAllocator final : public c10::Allocator {
 public:
  explicit TrapAllocator(c10::Allocator* real) : real_(real) {}

  c10::DataPtr allocate(size_t size) override { return real_->allocate(size); }
  void copy_data(void* to, const void* from, size_t count) const override {
    real_->copy_data(to, from, count);
    std::unique_lock lock(storage_watch().mutex);
    const auto trap = clone_traps.extract(from);
    lock.unlock();
    if (!trap) return;
    const c10::Storage storage(trap.mapped().storage.lock());
    storage.unsafeGetStorageImpl()->set_allocator(real_);
    queue_access(storage, trap.mapped().clone);
  }

 private:
  c10::Allocator* real_;
};

bool set_trap(const c10::Storage& storage) {
  static auto* const kAllocators = new std::map<c10::Allocator*, TrapAllocator>();
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (impl.allocator() == nullptr || !c10::impl::cow::has_simple_data_ptr(impl)) return false;
  clone_traps.emplace(storage.data(), CloneTrap{storage.getWeakStorageImpl(),
                                                c10::impl::cow::lazy_clone_storage(impl)});
  impl.set_allocator(&kAllocators->try_emplace(impl.allocator(), impl.allocator()).first->second);
  return true;
}

void clear_trap(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const auto trap = clone_traps.find(impl._mutable_data_ptr_no_checks().get());
  if (trap == clone_traps.end()) return;
  impl.set_allocator(trap->second.clone.allocator());
  clone_traps.erase(trap);
  // As the last owner, it takes the memory back with no copy.
  impl.mutable_data();
}

void free_dead_traps() {
  std::erase_if(clone_traps, [](const auto& entry) { return entry.second.storage.expired(); });
}

#endif

}  // namespace

void watch_storage(const at::Tensor& tensor, bool keep_contents, bool is_new) {
  const c10::Storage& storage = storage_of(tensor);
  if (!has_data(storage) || find_tag(tensor)) return;
  StorageWatch& watch = storage_watch();
  const std::lock_guard lock(watch.mutex);
  if (watch.storages.size() >= watch.next_sweep) {
    std::erase_if(watch.storages, [](const auto& entry) { return entry.second.storage.expired(); });
    watch.next_sweep = 2 * watch.storages.size() + 1024;
  }
  WatchedStorage& watched =
      watch.storages
          .try_emplace(storage_id(storage), WatchedStorage{.storage = storage.getWeakStorageImpl(),
                                                           .since_birth = is_new})
          .first->second;
  watch.any_storage = true;
  watched.keep_contents = keep_contents;
  if (watched.armed || watched.exposed) return;
  watched.armed = set_trap(storage);
  watched.since_birth = watched.since_birth && watched.armed;
}

bool stop_watching(const c10::Storage& storage) {
  const std::lock_guard lock(storage_watch().mutex);
  WatchedStorage* watched = find_watched(storage_id(storage));
  if (watched == nullptr || !std::exchange(watched->armed, false)) return false;
  clear_trap(storage);
  return true;
}

bool is_exposed(const c10::Storage& storage) {
  const std::lock_guard lock(storage_watch().mutex);
  const WatchedStorage* watched = find_watched(storage_id(storage));
  return watched != nullptr && watched->exposed;
}

bool is_written_only_by_operators(const c10::Storage& storage) {
  const std::lock_guard lock(storage_watch().mutex);
  const WatchedStorage* watched = find_watched(storage_id(storage));
  return watched != nullptr && watched->since_birth && !watched->exposed;
}

std::vector<RawAccess> take_raw_accesses() {
  if (!may_have_raw_accesses()) return {};
  StorageWatch& watch = storage_watch();
  const std::lock_guard lock(watch.mutex);
  free_dead_traps();
  watch.any_access = false;
  return std::exchange(watch.accesses, {});
}

bool may_have_raw_accesses() {
  return kTrapsHoldMemory ? storage_watch().any_storage : storage_watch().any_access;
}

TrustedAccess::TrustedAccess(ConstArguments arguments) {
  if (!storage_watch().any_storage) return;
  for_each_tensor(arguments, [&](size_t, const at::Tensor& tensor) {
    const c10::Storage& storage = storage_of(tensor);
    if (storage && stop_watching(storage)) paused_.push_back(storage.getWeakStorageImpl());
  });
}

TrustedAccess::~TrustedAccess() {
  for (const auto& weak : paused_) {
    const c10::Storage storage(weak.lock());
    if (!storage) continue;
    std::unique_lock lock(storage_watch().mutex);
    WatchedStorage* watched = find_watched(storage_id(storage));
    if (watched->armed || watched->exposed) continue;
    if ((watched->armed = set_trap(storage))) continue;
    // The operator has made it copy-on-write, so that a later access would go unseen.
    lock.unlock();
    queue_access(storage, {});
  }
}

}  // namespace aliquot
