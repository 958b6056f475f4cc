#include "tiles/held_results.h"

namespace aliquot::tiles {

void HeldResults::add(const at::Tensor& result, bool tiled) {
  const auto bytes = static_cast<int64_t>(result.storage().nbytes());
  entries_.insert_or_assign(result.storage().getWeakStorageImpl(),
                            Entry{WeakTensor(result.getIntrusivePtr()), tiled ? 0 : bytes});
  if (entries_.size() >= next_sweep_) forget_dropped();
}

int64_t HeldResults::bytes() {
  forget_dropped();
  int64_t bytes = 0;
  for (const auto& [storage, entry] : entries_) bytes += entry.bytes;
  return bytes;
}

bool HeldResults::any_tiled() const {
  return std::ranges::any_of(
      entries_, [](const auto& each) { return each.second.bytes == 0 && !each.first.expired(); });
}

void HeldResults::forget_dropped() {
  std::erase_if(entries_, [](const auto& each) {
    return each.second.bytes == 0 ? each.first.expired() : each.second.tensor.expired();
  });
  next_sweep_ = 2 * entries_.size() + 64;
}

}  // namespace aliquot::tiles
