#include "params/writes.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "internals/keys.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

bool can_write_exactly(const WeightUse& use) {
  // With gradients on, torch must get to refuse the write.
  return use.written && use.tensor.numel() > 0 && !is_recorded(use.tensor) &&
         use.tensor.dtype() == use.write_buffer()->weights.tensor.dtype() &&
         (use.whole ? use.whole->has_master() : use.params->weights().has_master(use.parameter));
}

/// The range of a write buffer that holds all that a call writes to it, and its fp32 copy.
struct Stretch {
  const WeightUse* use;
  Range range;
  Values values = {};
  at::Tensor exact = {};
};

std::map<WriteBuffer*, Stretch> widen_written(c10::ArrayRef<WeightUse> uses) {
  const Unintercepted plain;
  std::map<WriteBuffer*, Stretch> stretches;
  for (const WeightUse& use : uses) {
    if (!use.written) continue;
    use.whole ? use.whole->add_low_bits()
              : use.params->weights().edits().add_low_bits(use.parameter);
    const Range own = extent_of(use.tensor);
    Range& all = stretches.emplace(use.write_buffer(), Stretch{&use, own}).first->second.range;
    all = {std::min(all.begin, own.begin), std::max(all.end, own.end)};
  }
  for (auto& [buffer, stretch] : stretches) {
    stretch.values = buffer->values().part(stretch.range);
    stretch.exact = widen(stretch.values);
  }
  return stretches;
}

/// The stretch's values before any edit.
Values unedited(const Stretch& stretch) {
  if (const auto& whole = stretch.use->whole)
    return whole->original.part(stretch.range).to(stretch.exact.device());
  Shards& shards = stretch.use->params->shards();
  const Layout::Parameter& entry = shards.layout().parameters()[stretch.use->parameter];
  const Range range = stretch.range.shifted(entry.range.begin);
  return {shards.read(StateKind::kWeights, entry.unit, range),
          shards.read(StateKind::kWeightsLowBits, entry.unit, range)};
}

/// `p.copy_(p.clamp(...))`, or putting back a copy of `p`, writes each weight's own rounding. That
/// must not take away the small updates that its master has gathered.
at::Tensor keep_dropped_bits(const Stretch& stretch) {
  const Values shared = unedited(stretch);
  const at::Tensor written = stretch.exact.detach();
  return at::where(written == stretch.values.stored, widen(stretch.values),
                   at::where(written == shared.stored, widen(shared), written));
}

}  // namespace

std::vector<torch::jit::Stack> foreach_items(const Call& call) {
  if (!call.name().starts_with("aten::_foreach_") || call.info.result_count > 0) return {};
  const size_t count = call.arguments().front().toListRef().size();
  // addcmul_ and addcdiv_ may be given their scalars as a vector.
  const auto is_vector = [](auto& each) { return each.isTensor() && each.toTensor().dim() == 1; };
  const auto is_uneven = [&](const c10::IValue& each) {
    if (is_vector(each)) return static_cast<size_t>(each.toTensor().numel()) != count;
    return each.isList() && each.toListRef().size() != count;
  };
  if (std::ranges::any_of(call.arguments(), is_uneven)) return {};
  std::vector<torch::jit::Stack> items(count);
  for (size_t index = 0; index < count; ++index) {
    torch::jit::Stack& one = items[index];
    for (const c10::IValue& argument : call.arguments()) {
      if (argument.isList()) {
        one.emplace_back(c10::List<c10::IValue>(argument.toList().elementType()));
        one.back().toList().push_back(argument.toListRef()[index]);
      } else if (is_vector(argument)) {
        one.emplace_back(argument.toTensor().narrow(0, static_cast<int64_t>(index), 1));
      } else {
        one.push_back(argument);
      }
    }
  }
  return items;
}

bool split_foreach(Call& call) {
  std::vector<torch::jit::Stack> items = foreach_items(call);
  if (items.size() < 2) return false;
  for (torch::jit::Stack& item : items) call.op.callBoxed(item);
  call.finish({});
  return true;
}

bool write_exactly(Call& call, c10::ArrayRef<WeightUse> uses) {
  const auto is_updated = [](const Operand& each) { return each.usage >= Usage::kUpdate; };
  const auto suitable = std::ranges::count_if(uses, can_write_exactly);
  if (suitable == 0 || suitable != std::ranges::count_if(call.operands(), is_updated)) return false;

  const std::map<WriteBuffer*, Stretch> stretches = widen_written(uses);
  // Each written argument, and its fp32 substitute.
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
  std::unordered_map<TensorId, at::Tensor> exact_views;
  for (const WeightUse& use : uses) {
    if (!use.written) continue;
    const Stretch& stretch = stretches.at(use.write_buffer());
    const int64_t offset = use.tensor.storage_offset() - stretch.range.begin;
    at::Tensor view = stretch.exact.as_strided(use.tensor.sizes(), use.tensor.strides(), offset);
    swapped.emplace_back(use.tensor, view);
    exact_views[tensor_id(use.tensor)] = std::move(view);
  }
  bool from_rounded = false;
  bool from_tensor = false;
  replace_tensors(call.rewrite(), [&](size_t, const at::Tensor& tensor) {
    const auto found = exact_views.find(tensor_id(tensor));
    if (found != exact_views.end()) return found->second;
    from_rounded = from_rounded || is_half(format_of(tensor.scalar_type()));
    from_tensor = from_tensor || !is_wrapped_number(tensor);
    return tensor.to(exact_type(tensor.scalar_type()));
  });
  call.op.callBoxed(call.stack);

  const Unintercepted plain;
  for (const auto& [buffer, stretch] : stretches) {
    assign(stretch.values, from_rounded ? keep_dropped_bits(stretch) : stretch.exact.detach());
    const WeightUse& use = *stretch.use;
    const bool widened =
        from_rounded || (from_tensor && use.params->weights().edits().was_copied(use.parameter));
    buffer->low_bits_source = widened ? EditSource::kWidened : EditSource::kExact;
    if (from_rounded && call.info.copies) buffer->low_bits_source = EditSource::kRounded;
  }
  for (const auto& [original, exact] : swapped) {
    if (!original.is_inference()) increment_version(original);
  }
  restore_originals(call.results(), swapped);
  return true;
}

}  // namespace aliquot
