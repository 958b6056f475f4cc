#include "tiles/held_results.h"

namespace aliquot::tiles {

void HeldResults::add(const at::Tensor& result, bool tiled, bool swapped) {
  Entry& entry =
      entries_.add(result.storage(), {static_cast<int64_t>(result.storage().nbytes()), tiled});
  if (swapped) entry.tensors.emplace_back(result.getIntrusivePtr());
  if (entries_.size() >= next_sweep_) forget_dropped();
}

void HeldResults::add_alias(const at::Tensor& alias) {
  Entry* entry = entries_.lookup(alias);
  if (entry == nullptr || entry->tensors.empty()) return;
  std::erase_if(entry->tensors, std::mem_fn(&WeakTensor::expired));
  entry->tensors.emplace_back(alias.getIntrusivePtr());
}

int64_t HeldResults::bytes() {
  forget_dropped();
  int64_t bytes = 0;
  for (const auto& [storage, entry] : entries_) bytes += entry.tiled ? 0 : entry.bytes;
  return bytes;
}

bool HeldResults::any_tiled() const {
  return std::ranges::any_of(
      entries_, [](const auto& each) { return each.second.tiled && !each.first.expired(); });
}

void HeldResults::forget_dropped() {
  std::erase_if(entries_, [](const auto& each) {
    const std::vector<WeakTensor>& tensors = each.second.tensors;
    return tensors.empty() ? each.first.expired()
                           : std::ranges::all_of(tensors, &WeakTensor::expired);
  });
  next_sweep_ = 2 * entries_.size() + 64;
}

}  // namespace aliquot::tiles
