#include "shard/store.h"

#include <ATen/ops/from_blob.h>

namespace aliquot {
namespace {

Kind kind_of(Plane plane) {
  if (plane == Plane::kWeights) return Kind::kWeights;
  if (plane == Plane::kWeightsRest) return Kind::kMaster;
  return plane < Plane::kFirstMoment ? Kind::kGradients : Kind::kOptimizer;
}

Plane rest_of(Plane plane) {
  return static_cast<Plane>(static_cast<int>(plane) + 1);
}

}  // namespace

Store::Store(Layout layout, Policy policy, int rank, at::Device device)
    : layout_(std::move(layout)),
      policy_(policy),
      rank_(rank),
      device_(device),
      slots_(layout_.units().size()) {}

int64_t Store::shared_weight_bytes(const Layout& layout) {
  int64_t bytes = 0;
  for (const Layout::Unit& unit : layout.units()) bytes += unit.bytes();
  return bytes;
}

void Store::share_weights(const std::shared_ptr<Segment>& segment, int64_t offset) {
  for (int index = 0; index < std::ssize(slots_); ++index) {
    const Layout::Unit& unit = layout_.units()[index];
    at::Tensor mapped = at::from_blob(
        segment->data() + offset, {unit.size}, [segment](void*) {},
        at::TensorOptions(type(Plane::kWeights, index)));
    const int64_t own_bytes = layout_.shard_size(index, rank_) * unit.element_bytes;
    slot(Plane::kWeights, index) = {{std::move(mapped), ledger_->record(Kind::kWeights, own_bytes)},
                                    true};
    offset += unit.bytes();
  }
}

at::ScalarType Store::type(Plane plane, int unit) const {
  const auto own = static_cast<at::ScalarType>(layout_.units()[unit].type);
  if (plane >= Plane::kFirstMoment) return exact_type(own);
  const bool rest =
      plane == Plane::kWeightsRest || plane == Plane::kGradientsRest || plane == Plane::kLocalRest;
  return rest ? rest_type(format_of(own)) : own;
}

Placement Store::placement(Plane plane) const {
  if (plane == Plane::kWeights) return policy_.weights;
  if (plane == Plane::kLocal || plane == Plane::kLocalRest) return Placement::kWhole;
  return kind_of(plane) == Kind::kGradients ? Placement::kSharded : policy_.optimizer;
}

void Store::ensure(Plane plane, int unit) {
  if (has(plane, unit)) return;
  const bool whole = placement(plane) == Placement::kWhole || layout_.ranks() == 1;
  const int64_t size = whole ? layout_.units()[unit].size : layout_.shard_size(unit, rank_);
  // An fp16 weight that differs from its rest counts as exact, so zeros suit it as they do bf16.
  slot(plane, unit) = {allocate(*ledger_, kind_of(plane), size, type(plane, unit), device_), whole};
}

void Store::ensure_weights() {
  for (int unit = 0; unit < std::ssize(slots_); ++unit) {
    ensure(Plane::kWeights, unit);
    if (layout_.units()[unit].trainable && is_half(layout_.units()[unit].format)) {
      ensure(Plane::kWeightsRest, unit);
    }
  }
}

void Store::overlay_gradients(int unit) {
  ensure(Plane::kLocal, unit);
  if (has(Plane::kGradients, unit)) return;
  slot(Plane::kGradients, unit) = {{whole(Plane::kLocal, unit), {}}, true};
}

void Store::separate_gradients(int unit) {
  if (!has(Plane::kLocal, unit) ||
      !whole(Plane::kGradients, unit).is_same(whole(Plane::kLocal, unit))) {
    return;
  }
  slot(Plane::kGradients, unit) = {};
  ensure(Plane::kGradients, unit);
  for (const int bucket : layout_.units()[unit].buckets) {
    const Range slice = layout_.slice(bucket, rank_);
    view(Plane::kGradients, bucket, slice).copy_(view(Plane::kLocal, bucket, slice));
  }
}

at::Tensor Store::view(Plane plane, int bucket, Range range) const {
  const Slot& found = slot(plane, layout_.buckets()[bucket].unit);
  return part(found.buffer.tensor, found.whole ? range : layout_.in_shard(bucket, rank_, range));
}

Values Store::values(Plane plane, bool wide, int bucket, Range range) const {
  return {view(plane, bucket, range), wide ? view(rest_of(plane), bucket, range) : at::Tensor()};
}

Range Store::held(Placement placement, int span) const {
  return placement == Placement::kWhole ? layout_.spans()[span].range : layout_.piece(span, rank_);
}

void Store::write_weights(int parameter, const at::Tensor& value) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  const bool wide = has(Plane::kWeightsRest, entry.unit);
  for (const int span : entry.spans) {
    const int bucket = layout_.spans()[span].bucket;
    const Range range = held(policy_.weights, span);
    const Range own = held(policy_.optimizer, span);
    const auto source = [&](Range of) { return part(value, of.shifted(-entry.range.begin)); };
    if (range != own) {
      // Through a rest of its own, so that every rank rounds as the owner does.
      Values rounded{view(Plane::kWeights, bucket, range)};
      if (wide) {
        rounded.rest =
            rounded.narrow.new_empty({range.size()}, type(Plane::kWeightsRest, entry.unit));
      }
      assign(rounded, source(range));
    }
    assign(values(Plane::kWeights, wide, bucket, own), source(own));
  }
}

void Store::write_moment(int parameter, int moment, const at::Tensor& value) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  for (const int span : entry.spans) {
    const Range own = held(policy_.optimizer, span);
    view(moment_plane(moment), layout_.spans()[span].bucket, own)
        .copy_(part(value, own.shifted(-entry.range.begin)));
  }
}

void Store::write_edit(int parameter, const Values& value) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  for (const int span : entry.spans) {
    const int bucket = layout_.spans()[span].bucket;
    if (has(Plane::kWeightsRest, entry.unit)) {
      const Range own = held(policy_.optimizer, span);
      const Values before = values(Plane::kWeights, true, bucket, own);
      const Values after = value.part(own.shifted(-entry.range.begin));
      if (after.rest.defined()) {
        before.rest.copy_(after.rest);
      } else {
        carry_rest(before, after.narrow);
      }
    }
    const Range range = held(policy_.weights, span);
    view(Plane::kWeights, bucket, range)
        .copy_(part(value.narrow, range.shifted(-entry.range.begin)));
  }
}

}  // namespace aliquot
