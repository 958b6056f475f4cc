#include "shard/store.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "shard/byte_moments.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

Kind kind_of(Plane plane) {
  if (plane == Plane::kWeights) return Kind::kWeights;
  if (plane < Plane::kGradients) return Kind::kMaster;
  return plane < Plane::kFirstMoment ? Kind::kGradients : Kind::kOptimizer;
}

Plane low_bits_of(Plane plane) {
  return static_cast<Plane>(static_cast<int>(plane) + 1);
}

int moment_of(Plane plane) {
  return static_cast<int>(plane) - static_cast<int>(Plane::kFirstMoment);
}

Range in_bytes(Range elements, at::ScalarType type) {
  const auto width = static_cast<int64_t>(c10::elementSize(type));
  return {elements.begin * width, elements.end * width};
}

}  // namespace

Store::Store(Layout layout, Policy policy, int rank, at::Device device,
             const std::optional<std::filesystem::path>& folder, OnTierFailure on_failure)
    : layout_(std::move(layout)),
      policy_(policy),
      rank_(rank),
      device_(device),
      tiers_(device, ledger_, folder, std::move(on_failure)),
      slots_(layout_.units().size()),
      staging_(ledger_, device, at::kCPU, staging_bytes(layout_)),
      cpu_staging_(tiers_.cpu_ledger(), at::kCPU, device, staging_.capacity()) {}

int64_t Store::shared_weight_bytes(const Layout& layout) {
  int64_t bytes = 0;
  for (const Layout::Unit& unit : layout.units()) bytes += unit.bytes();
  return bytes;
}

void Store::share_weights(const std::shared_ptr<Segment>& segment) {
  int64_t offset = 0;
  for (int index = 0; index < std::ssize(slots_); ++index) {
    const Layout::Unit& unit = layout_.units()[index];
    at::Tensor mapped = at::from_blob(
        segment->data() + offset, {unit.size}, [segment](void*) {},
        at::TensorOptions(type(Plane::kWeights, index)));
    const int64_t own_bytes = layout_.shard_size(index, rank_) * unit.element_bytes;
    replace(Plane::kWeights, index,
            {{std::move(mapped), ledger_->record(Kind::kWeights, own_bytes)}, nullptr, true});
    offset += unit.bytes();
  }
}

void Store::relocate(Locations locations, const std::shared_ptr<Segment>& segment) {
  const Locations before = std::exchange(policy_.locations, locations);
  if (segment) share_weights(segment);
  for (int unit = 0; unit < std::ssize(slots_); ++unit) {
    if (!segment && locations.weights != before.weights) {
      replace(Plane::kWeights, unit, make_slot(Plane::kWeights, unit));
    }
    if (has(Plane::kWeightsRest, unit) && locations.optimizer != before.optimizer) {
      replace(Plane::kWeightsRest, unit, make_slot(Plane::kWeightsRest, unit));
    }
  }
  staging_.shrink();
  cpu_staging_.shrink();
}

bool Store::has_weights_alone() const {
  return std::all_of(slots_.begin(), slots_.end(), [](const auto& buffers) {
    return std::none_of(buffers.begin() + static_cast<size_t>(Plane::kGradients), buffers.end(),
                        [](const Slot& each) { return each.exists(); });
  });
}

at::ScalarType Store::type(Plane plane, int unit) const {
  const auto own = static_cast<at::ScalarType>(layout_.units()[unit].type);
  if (plane >= Plane::kFirstMoment) return is_coded(plane) ? at::kByte : exact_type(own);
  const bool rest = plane == Plane::kWeightsRest || plane == Plane::kBackupRest ||
                    plane == Plane::kGradientsRest || plane == Plane::kLocalLowBits;
  return rest ? low_bits_type(format_of(own)) : own;
}

at::Tensor Store::decoded(Plane plane, const at::Tensor& stored) const {
  return is_coded(plane) ? moment_from_bytes(moment_of(plane), stored).to(stored.device()) : stored;
}

at::Tensor Store::coded(Plane plane, const at::Tensor& values) const {
  return is_coded(plane) ? moment_to_bytes(moment_of(plane), values) : values;
}

Placement Store::placement(Plane plane) const {
  if (plane == Plane::kWeights) return policy_.weights;
  if (plane == Plane::kLocal || plane == Plane::kLocalLowBits) return Placement::kWhole;
  return kind_of(plane) == Kind::kGradients ? Placement::kSharded : policy_.optimizer;
}

Store::Slot Store::make_slot(Plane plane, int unit) {
  const bool whole = placement(plane) == Placement::kWhole || layout_.ranks() == 1;
  const int64_t size = whole ? layout_.units()[unit].size : layout_.shard_size(unit, rank_);
  const Kind kind = kind_of(plane);
  if (!is_offloaded(plane)) {
    return {allocate(*ledger_, kind, size, type(plane, unit), device_), nullptr, whole};
  }
  try {
    Tier* const found = tier(policy_.locations.of(kind));
    if (found == nullptr) fail("model state cannot go to a tier that this model does not have");
    return {{}, found->reserve(kind, in_bytes({0, size}, type(plane, unit)).end), whole};
  } catch (const Error& error) {
    // The other ranks are past the point where they could do without this one.
    tiers_.report_failure(error.what());
    throw;
  }
}

void Store::replace(Plane plane, int unit, Slot fresh) {
  Slot& present = slot(plane, unit);
  for (const int bucket : layout_.units()[unit].buckets) {
    if (!present.exists()) break;
    const Range range = placement(plane) == Placement::kWhole ? layout_.buckets()[bucket].range
                                                              : layout_.slice(bucket, rank_);
    Lease from;
    Lease to;
    from.parts_[0] = borrow(present, plane, bucket, range, Access::kRead, device_);
    to.parts_[0] = borrow(fresh, plane, bucket, range, Access::kWrite, device_);
    const at::Tensor elements = from.tensor();
    to.tensor().copy_(elements);
  }
  present = std::move(fresh);
}

void Store::ensure(Plane plane, int unit) {
  // An fp16 weight that differs from its low bits counts as exact, so zeros suit it as they do
  // bf16.
  if (!has(plane, unit)) slot(plane, unit) = make_slot(plane, unit);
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
  if (policy_.separate_sums || has(Plane::kGradients, unit)) return;
  const Slot& local = slot(Plane::kLocal, unit);
  slot(Plane::kGradients, unit) = {{local.buffer.tensor, {}}, local.room, true};
}

void Store::separate_gradients(int unit) {
  if (has(Plane::kLocal, unit) && coincide(Plane::kGradients, Plane::kLocal, unit)) {
    replace(Plane::kGradients, unit, make_slot(Plane::kGradients, unit));
  }
}

bool Store::coincide(Plane one, Plane other, int unit) const {
  return slot(one, unit).room == slot(other, unit).room &&
         slot(one, unit).buffer.tensor.is_same(slot(other, unit).buffer.tensor);
}

bool Store::is_offloaded(Plane plane) const {
  return policy_.locations.of(kind_of(plane)) != Location::kDevice;
}

Lease::Part Store::borrow(const Slot& found, Plane plane, int bucket, Range range, Access access,
                          at::Device where) const {
  const at::ScalarType element = type(plane, layout_.buckets()[bucket].unit);
  const Range place = found.whole ? range : layout_.in_shard(bucket, rank_, range);
  if (!found.room && where == device_) return {part(found.buffer.tensor, place)};
  if (range.empty()) return {at::empty({0}, at::TensorOptions(element).device(where))};

  const Range bytes = in_bytes(place, element);
  std::shared_ptr<Room> room = found.room;
  if (!room) room = room_over(found.buffer.tensor, tiers_.account(Location::kHost));
  if (where.is_cpu()) {
    if (const at::Tensor there = room->on_cpu(bytes); there.defined()) return {there.view(element)};
  }
  Lease::Part copy{.staging = where == device_ ? &staging_ : &cpu_staging_, .offset = bytes.begin};
  copy.block = copy.staging->take(bytes);
  copy.tensor = copy.block.bytes.view(element);
  if (access != Access::kWrite) copy.fetch = room->read(bytes.begin, copy.tensor);
  if (access != Access::kRead) copy.home = std::move(room);
  return copy;
}

Lease Store::lease(Plane plane, bool wide, int bucket, Range range, Access access,
                   std::optional<at::Device> where) const {
  const int unit = layout_.buckets()[bucket].unit;
  Lease lease;
  lease.parts_[0] =
      borrow(slot(plane, unit), plane, bucket, range, access, where.value_or(device_));
  if (wide) {
    lease.parts_[1] =
        borrow(slot(low_bits_of(plane), unit), low_bits_of(plane), bucket, range,
               access == Access::kWiden ? Access::kWrite : access, where.value_or(device_));
  }
  return lease;
}

void Store::finish_writes() {
  staging_.drain();
  cpu_staging_.drain();
}

std::unique_ptr<Copy> Store::start_copy(Plane plane, int unit, Range range, at::Tensor into) const {
  const int64_t offset = range.empty() ? 0 : in_bytes(range, type(plane, unit)).begin;
  return slot(plane, unit).room->read(offset, std::move(into));
}

at::Tensor Store::read(Plane plane, int unit, Range range) const {
  if (!slot(plane, unit).room) return part(slot(plane, unit).buffer.tensor, range);
  const c10::InferenceMode ordinary(false);
  at::Tensor into = at::empty({range.size()}, at::TensorOptions(type(plane, unit)).device(device_));
  start_copy(plane, unit, range, into)->wait();
  if (device_.is_cpu()) trim_heap_after(static_cast<int64_t>(into.nbytes()));
  return into;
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
      // Through temporary low bits, so that every rank rounds as the owner does.
      Lease all = lease(Plane::kWeights, false, bucket, range, Access::kWrite);
      Values rounded = all.values();
      if (wide) {
        rounded.rest =
            rounded.narrow.new_empty({range.size()}, type(Plane::kWeightsRest, entry.unit));
      }
      assign(rounded, source(range));
    }
    assign(lease(Plane::kWeights, wide, bucket, own, Access::kWrite).values(), source(own));
  }
}

void Store::write_moment(int parameter, int moment, const at::Tensor& value) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  for (const int span : entry.spans) {
    const Range own = held(policy_.optimizer, span);
    lease(moment_plane(moment), false, layout_.spans()[span].bucket, own, Access::kWrite)
        .tensor()
        .copy_(coded(moment_plane(moment), part(value, own.shifted(-entry.range.begin))));
  }
}

void Store::write_edit(int parameter, const Values& value) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  for (const int span : entry.spans) {
    const int bucket = layout_.spans()[span].bucket;
    if (has(Plane::kWeightsRest, entry.unit)) {
      const Range own = held(policy_.optimizer, span);
      const Values after = value.part(own.shifted(-entry.range.begin));
      if (after.rest.defined()) {
        lease(Plane::kWeightsRest, false, bucket, own, Access::kWrite).tensor().copy_(after.rest);
      } else {
        carry_rest(lease(Plane::kWeights, true, bucket, own, Access::kUpdate).values(),
                   after.narrow);
      }
    }
    const Range range = held(policy_.weights, span);
    lease(Plane::kWeights, false, bucket, range, Access::kWrite)
        .tensor()
        .copy_(part(value.narrow, range.shifted(-entry.range.begin)));
  }
}

}  // namespace aliquot
