#include "plan/memory.h"

#include <bit>
#include <map>

namespace aliquot {
namespace {

/// The pool keeps its blocks, and a block serves only units of about its size. Each size needs as
/// many as fit the budget, and two at least: one in use and one on its way.
int64_t predict_pool(const Layout& layout) {
  std::map<int, std::vector<int64_t>> by_size;
  for (const Layout::Unit& unit : layout.units()) {
    if (unit.size > 0)
      by_size[std::bit_width(static_cast<uint64_t>(unit.bytes()))].push_back(unit.bytes());
  }
  int64_t bytes = 0;
  for (const auto& [width, sizes] : by_size) {
    const auto [smallest, largest] = std::minmax_element(sizes.begin(), sizes.end());
    bytes += *largest *
             std::min(std::ssize(sizes), std::max<int64_t>(2, gather_budget(layout) / *smallest));
  }
  return bytes;
}

}  // namespace

Footprint predict_state(const Layout& layout, const Policy& policy, int rank, int moments) {
  Footprint bytes;
  for (int index = 0; index < std::ssize(layout.units()); ++index) {
    const Layout::Unit& unit = layout.units()[index];
    const auto held = [&](Placement placement) {
      return placement == Placement::kWhole ? unit.size : layout.shard_size(index, rank);
    };
    bytes[Kind::kWeights] += held(policy.weights) * unit.element_bytes;
    if (!unit.trainable) continue;
    bytes[Kind::kGradients] += held(policy.gradients) * unit.element_bytes;
    bytes[Kind::kMaster] += held(policy.optimizer) * widening_bytes(unit.format);
    bytes[Kind::kOptimizer] +=
        held(policy.optimizer) * moments * std::max<int64_t>(unit.element_bytes, sizeof(float));
  }
  return bytes;
}

Footprint predict_data_parallel(const Layout& layout, int moments) {
  Footprint bytes;
  for (const auto& parameter : layout.parameters()) {
    const int64_t size =
        parameter.numel() * (is_half(parameter.format) ? 4 : parameter.element_bytes);
    bytes[Kind::kWeights] += size;
    if (!parameter.trainable) continue;
    bytes[Kind::kGradients] += size;
    bytes[Kind::kOptimizer] += size * moments;
  }
  return bytes;
}

int64_t gather_budget(const Layout& layout) {
  return 3 * layout.unit_bytes();
}

int64_t gradient_budget(const Layout& layout) {
  return 2 * layout.unit_bytes();
}

int64_t predict_transient(const Layout& layout, const Policy& policy, bool fetched) {
  int64_t largest_trainable = 0;
  int64_t all_trainable = 0;
  for (const Layout::Unit& unit : layout.units()) {
    if (!unit.trainable) continue;
    largest_trainable = std::max(largest_trainable, unit.bytes());
    all_trainable += unit.bytes();
  }
  int64_t bytes = fetched ? predict_pool(layout) : 0;
  if (policy.gradients == Placement::kSharded) {
    bytes += std::min(all_trainable, gradient_budget(layout) + largest_trainable);
  }
  return bytes;
}

}  // namespace aliquot
