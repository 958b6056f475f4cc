#pragma once

#include <map>

#include "internals/tensors.h"

namespace aliquot {

/// Compares tensors, storages and weak pointers to storages by the storage's address.
struct ByStorage {
  using is_transparent = void;
  bool operator()(const auto& one, const auto& other) const {
    return std::less()(storage_id(one), storage_id(other));
  }
};

/// A table that a tensor or its storage looks up. A key keeps no memory alive, and keeps any other
/// storage from getting its address.
template <class Entry>
struct StorageMap : std::map<WeakStorage, Entry, ByStorage> {
  /// Null if `storage` has no entry.
  Entry* lookup(const auto& storage) {
    const auto found = this->find(storage);
    return found == this->end() ? nullptr : &found->second;
  }

  /// The entry of `storage`, which is `entry` if it had none.
  Entry& add(const c10::Storage& storage, Entry entry = {}) {
    return this->try_emplace(storage.getWeakStorageImpl(), std::move(entry)).first->second;
  }
};

}  // namespace aliquot
