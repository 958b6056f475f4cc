#include "tiles/weight_copies.h"

namespace aliquot::tiles {

std::optional<WeightUse> WeightCopies::use_by(const Call& call, const ShardedParams* params) {
  const int own = call.first_weight().index_in(params);
  if (own < 0 && parameters_.empty()) return std::nullopt;
  std::optional<WeightUse> use;
  for (const Operand& operand : call.operands()) {
    const int* parameter = own >= 0 && operand.tag ? &own : parameters_.lookup(operand.tensor);
    if (parameter == nullptr) continue;
    if (!use) use = {*parameter};
    use->largest = std::max(use->largest, operand.tensor.numel());
    use->total += operand.tensor.numel();
  }
  return use;
}

void WeightCopies::add(const at::Tensor& result, const WeightUse& use) {
  if (result.numel() != use.largest && result.numel() != use.total) return;
  parameters_.add(result.storage(), use.parameter);
  if (parameters_.size() < next_sweep_) return;
  std::erase_if(parameters_, [](const auto& entry) { return entry.first.expired(); });
  next_sweep_ = 2 * parameters_.size() + 64;
}

}  // namespace aliquot::tiles
