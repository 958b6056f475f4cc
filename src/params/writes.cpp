#include "params/writes.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "internals/keys.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

bool is_plain_view(const WeightUse& use) {
  return use.tensor.numel() > 0 &&
         use.tensor.dtype() == use.params->weights().local_meta(use.parameter).dtype();
}

}  // namespace

bool ExactWrite::applies(c10::ArrayRef<WeightUse> uses, size_t written_tensors) {
  size_t suitable = 0;
  for (const WeightUse& use : uses) {
    const ShardStore& store = use.params->shards().store();
    // With gradients on, torch must get to refuse the write.
    if (use.written && is_plain_view(use) &&
        store.has(StateKind::kWeightsLowBits, store.layout().parameters()[use.parameter].unit) &&
        !is_recorded(use.tensor)) {
      ++suitable;
    }
  }
  return suitable > 0 && suitable == written_tensors;
}

ExactWrite::ExactWrite(c10::ArrayRef<WeightUse> uses, Arguments arguments) {
  const auto buffer_of = [](const WeightUse& use) {
    return use.params->weights().edits().find(use.parameter);
  };
  {
    const Unintercepted plain;
    for (const WeightUse& use : uses) {
      if (!use.written) continue;
      use.params->weights().edits().add_low_bits(use.parameter);
      const Range range = extent_of(use.tensor);
      Range& all = stretches_.try_emplace(buffer_of(use), Stretch{&use, range}).first->second.range;
      all = {std::min(all.begin, range.begin), std::max(all.end, range.end)};
    }
    for (auto& [buffer, stretch] : stretches_) {
      stretch.values = buffer->values().part(stretch.range);
      stretch.exact = widen(stretch.values);
    }
  }
  std::unordered_map<TensorId, at::Tensor> exact_views;
  for (const WeightUse& use : uses) {
    if (!use.written) continue;
    const Stretch& stretch = stretches_.at(buffer_of(use));
    swapped_.emplace_back(
        use.tensor, stretch.exact.as_strided(use.tensor.sizes(), use.tensor.strides(),
                                             use.tensor.storage_offset() - stretch.range.begin));
    exact_views[tensor_id(use.tensor)] = swapped_.back().second;
  }
  replace_tensors(arguments, [&](size_t, const at::Tensor& tensor) {
    const auto found = exact_views.find(tensor_id(tensor));
    if (found != exact_views.end()) return found->second;
    rounded_source_ = rounded_source_ || is_half(format_of(tensor.scalar_type()));
    tensor_source_ = tensor_source_ || !is_wrapped_number(tensor);
    return tensor.to(exact_type(tensor.scalar_type()));
  });
}

/// `p.copy_(p.clamp(...))`, or putting back a copy of `p`, writes each weight's own rounding. That
/// must not take away the small updates that its master has gathered.
at::Tensor ExactWrite::keep_dropped_bits(const Stretch& stretch) {
  Shards& shards = stretch.use->params->shards();
  const Layout::Parameter& entry = shards.layout().parameters()[stretch.use->parameter];
  const Range range = stretch.range.shifted(entry.range.begin);
  const Values shared{shards.read(StateKind::kWeights, entry.unit, range),
                      shards.read(StateKind::kWeightsLowBits, entry.unit, range)};
  const at::Tensor written = stretch.exact.detach();
  return at::where(written == stretch.values.stored, widen(stretch.values),
                   at::where(written == shared.stored, widen(shared), written));
}

void ExactWrite::finish(Arguments results) {
  const Unintercepted plain;
  for (const auto& [buffer, stretch] : stretches_) {
    assign(stretch.values, rounded_source_ ? keep_dropped_bits(stretch) : stretch.exact.detach());
    const WeightUse& use = *stretch.use;
    const bool widened = tensor_source_ && use.params->weights().edits().was_copied(use.parameter);
    buffer->low_bits_source = widened ? EditSource::kWidened : EditSource::kExact;
    if (rounded_source_) buffer->low_bits_source = EditSource::kRounded;
  }
  for (const auto& [original, exact] : swapped_) {
    if (!original.is_inference()) increment_version(original);
  }
  restore_originals(results, swapped_);
}

}  // namespace aliquot
