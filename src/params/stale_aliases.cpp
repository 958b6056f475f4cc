#include "params/stale_aliases.h"

#include <atomic>
#include <map>
#include <mutex>

#include "base/error.h"
#include "internals/storage.h"
#include "memory/buffer.h"

namespace aliquot {
namespace {

struct StaleAlias {
  const StaleAliases* owner;
  int parameter;
  WeakStorage storage;
  Range bytes;
  std::optional<uint64_t> checksum = std::nullopt;
};

struct AliasTable {
  std::recursive_mutex mutex;
  /// A weak pointer keeps its storage's address from being used again.
  std::multimap<StorageId, StaleAlias> entries;
  std::atomic<bool> any = false;
};

AliasTable& alias_table = *new AliasTable();

void erase_aliases(const std::function<bool(const StaleAlias&)>& condition) {
  const std::lock_guard lock(alias_table.mutex);
  std::erase_if(alias_table.entries, [&](const auto& entry) { return condition(entry.second); });
  alias_table.any = !alias_table.entries.empty();
}

Range byte_extent_of(const at::Tensor& view) {
  const Range range = extent_of(view);
  return {range.begin * view.element_size(), range.end * view.element_size()};
}

[[noreturn]] void refuse_stale_write(const char* what, const std::string& name) {
  fail(what, " parameter '", name,
       "', which no longer lies in that memory: it moved in aliquot.prepare, at the end of "
       "aliquot.gathered(), or after `.data = ...`. Write to the parameter itself, or clone the "
       "tensor if it is meant to be a copy");
}

}  // namespace

StaleAliases::~StaleAliases() {
  erase_aliases([&](const StaleAlias& alias) { return alias.owner == this; });
}

void StaleAliases::add(int parameter, const at::Tensor& old) {
  if (old.numel() == 0) return;
  const std::lock_guard lock(alias_table.mutex);
  const StaleAlias alias{this, parameter, old.storage().getWeakStorageImpl(), byte_extent_of(old)};
  alias_table.entries.emplace(storage_id(old), alias);
  alias_table.any = true;
}

void StaleAliases::forget(int parameter) {
  erase_aliases(
      [&](const StaleAlias& alias) { return alias.owner == this && alias.parameter == parameter; });
}

void StaleAliases::refuse_raw_writes() {
  if (!alias_table.any) return;
  erase_aliases([](const StaleAlias& alias) { return alias.storage.expired(); });
  // Declared first, as freeing a storage may need Python.
  std::vector<c10::Storage> storages;
  const std::lock_guard lock(alias_table.mutex);
  std::optional<std::string> written;
  for (auto& [address, alias] : alias_table.entries) {
    if (alias.owner != this) continue;
    const c10::Storage& storage = storages.emplace_back(alias.storage.lock());
    // NumPy marks a storage as not resizable. So do torch.load and mapped files, which may be large
    // and have no allocator.
    if (!storage || !storage.device().is_cpu() || storage.allocator() == nullptr ||
        (alias.checksum && storage.resizable())) {
      continue;
    }
    const at::Tensor all = whole_storage(storage);
    if (find_tag(all) || alias.bytes.end > all.numel()) continue;
    const uint64_t now = checksum_of(all.slice(0, alias.bytes.begin, alias.bytes.end));
    if (std::exchange(alias.checksum, now).value_or(now) != now && !written)
      written = namer_(alias.parameter);
  }
  if (written) refuse_stale_write("a write through a NumPy array has not reached", *written);
}

void StaleAliases::refuse_write(const at::Tensor& tensor) {
  if (!alias_table.any || tensor.layout() != at::kStrided || tensor.is_nested()) return;
  const std::lock_guard lock(alias_table.mutex);
  const auto [first, last] = alias_table.entries.equal_range(storage_id(tensor));
  for (auto entry = first; entry != last && tensor.numel() > 0; ++entry) {
    const StaleAlias& alias = entry->second;
    if (intersect(byte_extent_of(tensor), alias.bytes).empty()) continue;
    if (const auto name = alias.owner->namer_(alias.parameter))
      refuse_stale_write("this write would not reach", *name);
  }
}

}  // namespace aliquot
