#include "graph/undo.h"

#include "base/sizes.h"
#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {

void Undo::note_object(const at::Tensor& tensor) {
  if (!is_plain(tensor) || !tensor.is_leaf() || tensor.is_inference() || find_tag(tensor)) return;
  const auto seen = seen_.find(storage_id(tensor));
  if (seen != seen_.end() && !seen->second.contents.defined()) return;
  const Unintercepted plain;
  objects_.try_emplace(tensor_id(tensor), Object{tensor, tensor.variable_data(), tensor.grad()});
}

void Undo::guard(const at::Tensor& tensor) {
  if (!is_plain(tensor) || find_tag(tensor) || !has_data(tensor.storage())) return;
  const c10::Storage& storage = tensor.storage();
  if (storage.resizable() && !is_exposed(storage)) {
    guarded_.emplace(storage_id(tensor), storage.getWeakStorageImpl());
    return watch_storage(tensor, true);
  }
  // There may be a pointer already. A large storage may be a whole data set.
  constexpr int64_t kMostCopiedInAdvance = kMiB;
  if (std::cmp_greater(storage.nbytes(), kMostCopiedInAdvance)) return;
  const Unintercepted plain;
  seen_.emplace(storage_id(tensor),
                Seen{storage.getWeakStorageImpl(), whole_storage(storage).clone()});
}

void Undo::note_access(const RawAccess& access) {
  const StorageId address = storage_id(access.storage);
  if (!access.before || !guarded_.contains(address)) return;
  seen_.emplace(address, Seen{access.storage.getWeakStorageImpl(), whole_storage(access.before)});
}

void Undo::before(const Call& call, const Operands& operands) {
  if (const auto generator = call.generator()) {
    const auto is_it = [&](const auto& entry) { return entry.first == *generator; };
    if (std::none_of(generators_.begin(), generators_.end(), is_it)) {
      generators_.emplace_back(*generator, generator->get_state());
    }
  }
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    if (usage != Usage::kRead) note_object(tensor);
    if (tensor.requires_grad()) note_object(base_of(tensor));
    if (usage == Usage::kRead || seen_.contains(storage_id(tensor)) || find_tag(tensor)) continue;
    if (is_spared_ != nullptr && is_spared_(tensor)) continue;
    const Unintercepted plain;
    seen_.emplace(storage_id(tensor), Seen{tensor.storage().getWeakStorageImpl(),
                                           whole_storage(tensor.storage()).clone()});
  }
}

void Undo::after(const Call& call, const Operands& operands) {
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (!operands.is_new(result)) return;
    seen_.emplace(storage_id(result), Seen{result.storage().getWeakStorageImpl()});
  });
}

Undo::~Undo() {
  const Unintercepted plain;
  for (const auto& [address, weak] : guarded_) {
    if (const c10::Storage storage{weak.lock()}) stop_watching(storage);
  }
  for (auto& [generator, state] : generators_) generator.set_state(state);
  for (const auto& [impl, object] : objects_) {
    if (!object.tensor.is_set_to(object.data)) object.tensor.set_data(object.data);
    if (object.tensor.requires_grad()) object.tensor.mutable_grad() = object.gradient;
  }
  for (const auto& [address, seen] : seen_) {
    const c10::Storage storage(seen.storage.lock());
    if (!storage || !seen.contents.defined() || storage.nbytes() < seen.contents.nbytes()) continue;
    const at::Tensor now = whole_storage(storage).narrow(0, 0, seen.contents.numel());
    // Memory that was borrowed, and that nothing wrote, may be read-only.
    if (storage.resizable() || !now.equal(seen.contents)) now.copy_(seen.contents);
  }
}

}  // namespace aliquot
