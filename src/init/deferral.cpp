#include "init/deferral.h"

#include <ATen/TensorOperators.h>

#include "init/deferred.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "memory/buffer.h"

namespace aliquot::deferring {

Deferral& deferral() {
  static auto* const kDeferral = new Deferral();
  return *kDeferral;
}

bool is_tapeable(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_meta() && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         storage_of(tensor);
}

uint64_t contents_hash(const c10::Storage& storage) {
  if (storage.device().is_cpu()) return checksum_of_touched(storage.data(), storage.nbytes());
  const Unintercepted plain;
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  const at::Tensor all = whole_storage(storage);
  const int64_t words = bytes / 8 * 8;
  return bytes +
         (all.slice(0, 0, words).view(at::kLong).sum() + all.slice(0, words).sum()).item<int64_t>();
}

Tracked* find_tracked(const at::Tensor& tensor) {
  return is_tapeable(tensor) ? deferral().tracked.lookup(tensor) : nullptr;
}

Tracked* find_unchanged(const at::Tensor& tensor) {
  Tracked* tracked = find_tracked(tensor);
  if (tracked == nullptr || tracked->deferred) return tracked;
  const c10::Storage& storage = tensor.storage();
  if (!find_tag(tensor) && storage.resizable() && contents_hash(storage) == tracked->hash)
    return tracked;
  forget_deferred(storage);
  return nullptr;
}

Tracked& track(const c10::Storage& storage, int step) {
  return deferral().tracked.add(storage) = {{deferral().tape.new_storage_number(), step}};
}

void drop_memory(Tracked& tracked, const c10::Storage& storage) {
  tracked.deferred = true;
  tracked.has_memory = false;
  move_memory(new_storage(0, storage.device()), storage);
  lock_storage(storage, kNoMemory);
}

void materialize_storage(Tracked& tracked, const c10::Storage& storage) {
  if (!tracked.has_memory) {
    move_memory(deferral().tape.replay(tracked.version, storage, Tape::Fidelity::kExact), storage);
  }
  tracked.has_memory = true;
  unlock_storage(storage);
}

void drop_materialized(std::vector<WeakStorage> kept) {
  for (const WeakStorage& weak : deferral().materialized) {
    const c10::Storage storage(weak.lock());
    Tracked* tracked = storage ? deferral().tracked.lookup(storage) : nullptr;
    if (tracked != nullptr && tracked->deferred && std::ranges::count(kept, weak) == 0)
      drop_memory(*tracked, storage);
  }
  deferral().materialized = std::move(kept);
}

void tidy_up() {
  Deferral& state = deferral();
  drop_materialized();
  if (state.builders > 0) return;
  std::erase_if(state.tracked,
                [](const auto& entry) { return !entry.second.deferred || entry.first.expired(); });
  if (!state.tracked.empty()) return;
  state.tape = {};
  state.layer.reset();
}

}  // namespace aliquot::deferring
