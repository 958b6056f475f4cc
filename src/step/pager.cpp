#include "step/pager.h"

#include <ATen/ops/empty.h>

#include "io/direct_file.h"

namespace aliquot {
namespace {

constexpr const char* kPagedOut =
    "this tensor belongs to an optimizer whose state is offloaded, and has its values only for "
    "torch's operators in that optimizer's methods; use optimizer.state_dict() and "
    "optimizer.load_state_dict(), or do not offload the optimizer";

int64_t size_of(const c10::Storage& storage) {
  return static_cast<int64_t>(storage.nbytes());
}

/// In pieces, two at a time, as an accelerator's copy to a disk takes its size in pinned memory.
void copy_in_pieces(Allocation& allocation, bool writing, const at::Tensor& bytes) {
  std::unique_ptr<Copy> last;
  for (const Range range : split({0, bytes.numel()}, 16 * kMiB)) {
    std::unique_ptr<Copy> next = allocation.start(writing, range.begin, part(bytes, range));
    if (last) last->wait();
    last = std::move(next);
  }
  if (last) last->wait();
}

}  // namespace

bool Pager::takes(int64_t bytes) const {
  constexpr int64_t kLargestScalar = 16;
  return is_on() && bytes > kLargestScalar &&
         bytes >= std::min(kBlockBytes, store_.layout().unit_bytes() / 16);
}

void Pager::add(const Tensors& tensors, Kind kind) {
  ++clock_;
  for (const at::Tensor& tensor : tensors) {
    const c10::Storage& storage = storage_of(tensor);
    if (!storage || has(tensor) || has_descriptor(tensor) || tensor.device() != store_.device() ||
        !storage.resizable() || !takes(size_of(storage))) {
      continue;
    }
    const auto added = pages_.emplace(
        storage_id(storage),
        Page{.storage = storage.getWeakStorageImpl(), .kind = kind, .dirty = true, .used = clock_});
    mark_resident(added.first->second, storage);
  }
  make_room(0);
}

c10::Storage Pager::add_unread(int64_t bytes, Source source) {
  c10::Storage storage = new_storage(bytes, store_.device());
  lock_storage(storage, kPagedOut);
  pages_.emplace(storage_id(storage),
                 Page{storage.getWeakStorageImpl(), Kind::kBuffers, std::move(source)});
  return storage;
}

void Pager::use(const Tensors& read, const Tensors& written) {
  ++clock_;
  std::vector<c10::Storage> absent;
  int64_t bytes = 0;
  for (const Tensors* tensors : {&read, &written}) {
    for (const at::Tensor& tensor : *tensors) {
      const auto found = pages_.find(storage_id(tensor));
      if (found == pages_.end() || std::exchange(found->second.used, clock_) == clock_) continue;
      if (found->second.entry) {
        resident_.splice(resident_.end(), resident_, found->second.place);
      } else {
        bytes += size_of(absent.emplace_back(tensor.storage()));
      }
    }
  }
  if (!absent.empty()) make_room(bytes);
  for (const c10::Storage& storage : absent) page_in(pages_.at(storage_id(storage)), storage);
  for (const at::Tensor& tensor : written) {
    if (has(tensor)) pages_.at(storage_id(tensor)).dirty = true;
  }
}

void Pager::pin(const Tensors& tensors) {
  use({}, tensors);
  for (const at::Tensor& tensor : tensors) {
    if (has(tensor)) pages_.at(storage_id(tensor)).pinned = true;
  }
}

void Pager::detach_sources() {
  for (const c10::Storage& storage : sweep()) {
    const auto found = pages_.find(storage_id(storage));
    if (found == pages_.end() || !found->second.source) continue;
    use({}, {whole_storage(storage)});
    pages_.at(storage_id(storage)).source = nullptr;
  }
}

void Pager::settle(const Tensors& state) {
  detach_sources();
  for (const at::Tensor& tensor : state) {
    if (has(tensor)) pages_.at(storage_id(tensor)).is_state = true;
  }
  for (const c10::Storage& storage : sweep()) {
    Page& page = pages_.at(storage_id(storage));
    page.pinned = false;
    if (page.is_state && storage.resizable()) {
      if (page.entry) page_out(page, storage);
      continue;
    }
    if (!page.entry) page_in(page, storage);
    erase(storage_id(storage));
  }
  old_spares_ = std::exchange(spares_, {});
}

at::Tensor Pager::copy_to_cpu(const at::Tensor& tensor) const {
  const Page& page = pages_.at(storage_id(tensor));
  const at::Tensor bytes = at::empty({size_of(tensor.storage())}, at::kByte);
  if (page.entry) {
    bytes.copy_(whole_storage(tensor.storage()));
  } else if (page.allocation) {
    copy_in_pieces(*page.allocation, false, bytes);
  } else {
    fail(kPagedOut);
  }
  at::Tensor copy = view_storage(bytes.storage(), tensor.scalar_type(), tensor);
  set_geometry(copy, tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return copy;
}

void Pager::mark_resident(Page& page, const c10::Storage& storage) {
  page.entry = store_.ledger()->record(Kind::kBuffers, size_of(storage), true);
  page.place = resident_.insert(resident_.end(), storage_id(storage));
}

void Pager::page_in(Page& page, const c10::Storage& storage) {
  const at::Tensor bytes = whole_storage(allocate_storage(size_of(storage), store_.device()));
  page.source ? page.source(bytes) : copy_in_pieces(*page.allocation, false, bytes);
  unlock_storage(storage);
  move_memory(bytes.storage(), storage);
  mark_resident(page, storage);
}

void Pager::page_out(Page& page, const c10::Storage& storage) {
  if (page.dirty) {
    if (!page.allocation || page.allocated != size_of(storage))
      allocate_in_tier(page, size_of(storage));
    copy_in_pieces(*page.allocation, true, whole_storage(storage));
    page.source = nullptr;
    page.dirty = false;
  }
  move_memory(storage, new_storage(0, store_.device()));
  lock_storage(storage, kPagedOut);
  page.entry = nullptr;
  resident_.erase(page.place);
}

void Pager::make_room(int64_t bytes) {
  std::vector<c10::Storage> movable;
  for (auto next = resident_.begin(); next != resident_.end();) {
    const StorageId id = *next++;
    const Page& page = pages_.at(id);
    c10::Storage storage(page.storage.lock());
    // A storage is not resizable once a NumPy array may point to its memory.
    if (!storage || !storage.resizable()) {
      erase(id);
      continue;
    }
    bytes += size_of(storage);
    if (!page.pinned && page.used != clock_) movable.push_back(std::move(storage));
  }
  for (const c10::Storage& storage : movable) {
    if (bytes <= capacity_) break;
    page_out(pages_.at(storage_id(storage)), storage);
    bytes -= size_of(storage);
  }
}

void Pager::allocate_in_tier(Page& page, int64_t bytes) {
  keep_as_spare(page);
  sweep();
  page.allocated = bytes;
  for (Spares* spares : {&old_spares_, &spares_}) {
    if (auto spare = spares->extract({page.kind, bytes})) {
      page.allocation = std::move(spare.mapped());
      return;
    }
  }
  try {
    page.allocation = store_.tier(store_.policy().locations.optimizer)->reserve(page.kind, bytes);
  } catch (const Error& error) {
    // The other ranks are past the point where they could do without this one.
    store_.tiers().report_failure(error.what());
    throw;
  }
}

void Pager::keep_as_spare(Page& page) {
  std::unique_ptr<Allocation> freed = std::move(page.allocation);
  if (freed && store_.policy().locations.optimizer == Location::kHost)
    spares_.emplace(std::pair(page.kind, page.allocated), std::move(freed));
}

void Pager::erase(StorageId storage) {
  const auto found = pages_.find(storage);
  if (found == pages_.end()) return;
  if (found->second.entry) resident_.erase(found->second.place);
  keep_as_spare(found->second);
  pages_.erase(found);
}

std::vector<c10::Storage> Pager::sweep() {
  std::vector<c10::Storage> alive;
  for (auto next = pages_.begin(); next != pages_.end();) {
    const auto& [id, page] = *next++;
    if (auto storage = page.storage.lock()) {
      alive.emplace_back(std::move(storage));
    } else {
      erase(id);
    }
  }
  return alive;
}

}  // namespace aliquot
