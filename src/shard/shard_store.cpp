#include "shard/shard_store.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "kernels/formats.h"
#include "solver/memory.h"

namespace aliquot {
namespace {

Kind kind_of(StateKind state_kind) {
  if (state_kind == StateKind::kWeights) return Kind::kWeights;
  if (state_kind < StateKind::kGradients) return Kind::kMaster;
  return state_kind < StateKind::kFirstMoment ? Kind::kGradients : Kind::kOptimizer;
}

StateKind low_bits_of(StateKind state_kind) {
  return static_cast<StateKind>(static_cast<int>(state_kind) + 1);
}

Range in_bytes(Range elements, at::ScalarType type) {
  const auto width = static_cast<int64_t>(c10::elementSize(type));
  return {elements.begin * width, elements.end * width};
}

}  // namespace

ShardStore::ShardStore(Layout layout, Policy policy, int rank, at::Device device,
                       const std::optional<std::filesystem::path>& folder, OnTierFailure on_failure)
    : layout_(std::move(layout)),
      policy_(policy),
      rank_(rank),
      device_(device),
      tiers_(device, ledger_, folder, std::move(on_failure)),
      slots_(layout_.units().size()),
      staging_(ledger_, device, at::kCPU, staging_bytes(layout_), staging_threads(policy)),
      cpu_staging_(tiers_.cpu_ledger(), at::kCPU, device, staging_bytes(layout_)) {}

void ShardStore::share_weights(const std::shared_ptr<SharedMemory>& memory) {
  int64_t offset = 0;
  for (int index = 0; index < std::ssize(slots_); ++index) {
    const Layout::Unit& unit = layout_.units()[index];
    at::Tensor mapped = at::from_blob(
        memory->data() + offset, {unit.size}, [memory](void*) {},
        at::TensorOptions(type(StateKind::kWeights, index)));
    const int64_t own_bytes = layout_.shard_size(index, rank_) * unit.element_bytes;
    replace(StateKind::kWeights, index,
            {{std::move(mapped), ledger_->record(Kind::kWeights, own_bytes)}, nullptr, true});
    offset += unit.bytes();
  }
}

void ShardStore::relocate(Locations locations, const std::shared_ptr<SharedMemory>& memory) {
  const Locations before = std::exchange(policy_.locations, locations);
  if (memory) share_weights(memory);
  for (int unit = 0; unit < std::ssize(slots_); ++unit) {
    const auto remake = [&](StateKind kind) { replace(kind, unit, make_slot(kind, unit)); };
    if (!memory && locations.weights != before.weights) remake(StateKind::kWeights);
    if (has(StateKind::kWeightsLowBits, unit) && locations.optimizer != before.optimizer)
      remake(StateKind::kWeightsLowBits);
  }
  staging_.shrink();
  cpu_staging_.shrink();
}

bool ShardStore::has_weights_alone() const {
  return std::ranges::all_of(slots_, [](const auto& buffers) {
    return std::none_of(buffers.begin() + static_cast<size_t>(StateKind::kGradients), buffers.end(),
                        std::mem_fn(&Slot::exists));
  });
}

at::ScalarType ShardStore::type(StateKind state_kind, int unit) const {
  const auto own = static_cast<at::ScalarType>(layout_.units()[unit].type);
  if (state_kind >= StateKind::kFirstMoment)
    return is_coded(state_kind) ? at::kByte : exact_type(own);
  const bool low_bits =
      state_kind == StateKind::kWeightsLowBits || state_kind == StateKind::kBackupLowBits ||
      state_kind == StateKind::kGradientsLowBits || state_kind == StateKind::kLocalLowBits;
  return low_bits ? low_bits_type(format_of(own)) : own;
}

at::Tensor ShardStore::decoded(StateKind state_kind, const at::Tensor& stored) const {
  if (!is_coded(state_kind)) return stored;
  const at::Tensor bytes = stored.cpu();
  const at::Tensor values = bytes.new_empty({bytes.numel()}, at::kFloat);
  auto* from = bytes.data_ptr<uint8_t>();
  auto* to = values.data_ptr<float>();
  for (int64_t i = 0, size = bytes.numel(); i < size; ++i) {
    to[i] = state_kind == StateKind::kFirstMoment ? formats::FirstByte{from}.load(i)
                                                  : formats::SecondByte{from}.load(i);
  }
  return values.to(stored.device());
}

at::Tensor ShardStore::coded(StateKind state_kind, const at::Tensor& values) const {
  if (!is_coded(state_kind)) return values;
  const at::Tensor here = values.cpu().to(at::kFloat).contiguous();
  at::Tensor bytes = here.new_empty({here.numel()}, at::kByte);
  const auto* from = here.const_data_ptr<float>();
  auto* to = bytes.data_ptr<uint8_t>();
  for (int64_t i = 0, size = here.numel(); i < size; ++i) {
    if (state_kind == StateKind::kFirstMoment) {
      formats::FirstByte{to}.store(i, from[i], formats::kEvenChance);
    } else {
      formats::SecondByte{to}.store(i, from[i], formats::kEvenChance);
    }
  }
  return bytes;
}

std::optional<Range> ShardStore::find_weights(int unit, Range range) const {
  if (is_whole(StateKind::kWeights, unit)) return range;
  std::optional<int64_t> first;
  for (const int bucket : layout_.units()[unit].buckets) {
    const Range wanted = intersect(range, layout_.buckets()[bucket].range);
    if (wanted.empty()) continue;
    if (intersect(wanted, layout_.slice(bucket, rank_)) != wanted) return std::nullopt;
    if (!first) first = layout_.in_shard(bucket, rank_, wanted).begin;
  }
  return Range{0, range.size()}.shifted(first.value_or(0));
}

Placement ShardStore::placement(StateKind state_kind, int unit) const {
  if (state_kind == StateKind::kWeights) return policy_.weights_of(layout_.units()[unit]);
  if (state_kind == StateKind::kLocal || state_kind == StateKind::kLocalLowBits)
    return Placement::kWhole;
  return kind_of(state_kind) == Kind::kGradients ? Placement::kSharded : policy_.optimizer;
}

ShardStore::Slot ShardStore::make_slot(StateKind state_kind, int unit) {
  const bool whole = placement(state_kind, unit) == Placement::kWhole || layout_.ranks() == 1;
  const int64_t size = whole ? layout_.units()[unit].size : layout_.shard_size(unit, rank_);
  const Kind kind = kind_of(state_kind);
  if (!is_offloaded(state_kind)) {
    return {allocate(*ledger_, kind, size, type(state_kind, unit), device_), nullptr, whole};
  }
  try {
    Tier* const found = tier(policy_.locations.of(kind));
    if (found == nullptr) fail("model state cannot go to a tier that this model does not have");
    return {{}, found->reserve(kind, in_bytes({0, size}, type(state_kind, unit)).end), whole};
  } catch (const Error& error) {
    // The other ranks are past the point where they could do without this one.
    tiers_.report_failure(error.what());
    throw;
  }
}

void ShardStore::replace(StateKind state_kind, int unit, Slot fresh) {
  Slot& present = slot(state_kind, unit);
  for (const int bucket : layout_.units()[unit].buckets) {
    if (!present.exists()) break;
    const Range range = placement(state_kind, unit) == Placement::kWhole
                            ? layout_.buckets()[bucket].range
                            : layout_.slice(bucket, rank_);
    Lease both;
    both.values_ = {borrow(both, fresh, state_kind, bucket, range, Access::kWrite, device_)};
    const at::Tensor from =
        borrow(both, present, state_kind, bucket, range, Access::kRead, device_);
    both.tensor().copy_(from);
  }
  present = std::move(fresh);
}

void ShardStore::ensure(StateKind state_kind, int unit) {
  // An fp16 weight that differs from its low bits counts as exact, so zeros suit it as well.
  if (!has(state_kind, unit)) slot(state_kind, unit) = make_slot(state_kind, unit);
}

bool ShardStore::ensure_low_bits(int unit) {
  const bool half = is_half(layout_.units()[unit].format);
  if (half) ensure(StateKind::kWeightsLowBits, unit);
  return half;
}

void ShardStore::ensure_weights() {
  for (int unit = 0; unit < std::ssize(slots_); ++unit) {
    ensure(StateKind::kWeights, unit);
    if (layout_.units()[unit].trainable) ensure_low_bits(unit);
  }
}

void ShardStore::overlay_gradients(int unit) {
  ensure(StateKind::kLocal, unit);
  if (policy_.separate_sums || has(StateKind::kGradients, unit)) return;
  const Slot& local = slot(StateKind::kLocal, unit);
  slot(StateKind::kGradients, unit) = {{local.buffer.tensor, {}}, local.allocation, true};
}

void ShardStore::separate_gradients(int unit) {
  if (has(StateKind::kLocal, unit) && coincide(StateKind::kGradients, StateKind::kLocal, unit)) {
    replace(StateKind::kGradients, unit, make_slot(StateKind::kGradients, unit));
  }
}

bool ShardStore::coincide(StateKind one, StateKind other, int unit) const {
  return slot(one, unit).allocation == slot(other, unit).allocation &&
         slot(one, unit).buffer.tensor.is_same(slot(other, unit).buffer.tensor);
}

bool ShardStore::is_offloaded(StateKind state_kind) const {
  return policy_.locations.of(kind_of(state_kind)) != Location::kDevice;
}

at::Tensor ShardStore::borrow(Lease& lease, const Slot& found, StateKind state_kind, int bucket,
                              Range range, Access access, at::Device where) const {
  const at::ScalarType element = type(state_kind, layout_.buckets()[bucket].unit);
  const Range place = found.whole ? range : layout_.in_shard(bucket, rank_, range);
  if (!found.allocation && where == device_) return part(found.buffer.tensor, place);
  if (range.empty()) return at::empty({0}, at::TensorOptions(element).device(where));

  const Range bytes = in_bytes(place, element);
  std::shared_ptr<Allocation> allocation = found.allocation;
  if (!allocation)
    allocation = allocation_over(found.buffer.tensor, tiers_.account(Location::kHost));
  const at::Tensor there = where.is_cpu() ? allocation->on_cpu(bytes) : at::Tensor();
  if (there.defined()) return there.view(element);
  Lease::Staged& copy = lease.copies_.emplace_back();
  copy.staging = where == device_ ? &staging_ : &cpu_staging_;
  copy.offset = bytes.begin;
  copy.block = copy.staging->take(bytes);
  copy.tensor = copy.block.bytes.view(element);
  if (access != Access::kWrite) copy.fetch = allocation->read(bytes.begin, copy.tensor);
  if (access != Access::kRead) copy.home = std::move(allocation);
  return copy.tensor;
}

Lease ShardStore::lease(StateKind state_kind, bool wide, int bucket, Range range, Access access,
                        std::optional<at::Device> where) const {
  const int unit = layout_.buckets()[bucket].unit;
  Lease lease;
  const auto tensor_of = [&](StateKind kind, Access as) {
    return borrow(lease, slot(kind, unit), kind, bucket, range, as, where.value_or(device_));
  };
  lease.values_.stored = tensor_of(state_kind, access);
  if (access == Access::kWiden) access = Access::kWrite;
  if (wide) lease.values_.low_bits = tensor_of(low_bits_of(state_kind), access);
  return lease;
}

Lease ShardStore::lease_masters(const Piece& piece, Access access,
                                std::optional<at::Device> where) const {
  const int unit = layout_.buckets()[layout_.spans()[piece.span].bucket].unit;
  return lease(StateKind::kWeights, has(StateKind::kWeightsLowBits, unit), piece, access, where);
}

void ShardStore::finish_writes() {
  staging_.drain();
  cpu_staging_.drain();
}

std::unique_ptr<Copy> ShardStore::start_copy(StateKind state_kind, int unit, Range range,
                                             at::Tensor into) const {
  const int64_t offset = range.empty() ? 0 : in_bytes(range, type(state_kind, unit)).begin;
  return slot(state_kind, unit).allocation->read(offset, std::move(into));
}

at::Tensor ShardStore::read(StateKind state_kind, int unit, Range range) const {
  if (!slot(state_kind, unit).allocation) return part(slot(state_kind, unit).buffer.tensor, range);
  const c10::InferenceMode ordinary(false);
  at::Tensor into =
      at::empty({range.size()}, at::TensorOptions(type(state_kind, unit)).device(device_));
  start_copy(state_kind, unit, range, into)->wait();
  if (device_.is_cpu()) trim_heap_after(static_cast<int64_t>(into.nbytes()));
  return into;
}

Range ShardStore::held(Placement placement, int span) const {
  return placement == Placement::kWhole ? layout_.spans()[span].range : layout_.piece(span, rank_);
}

std::vector<ShardStore::Piece> ShardStore::pieces(int parameter, Placement placement,
                                                  int64_t most) const {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  std::vector<Piece> all;
  for (const int span : entry.spans) {
    for (const Range range : split(held(placement, span), std::min(most, entry.numel())))
      all.push_back({span, range, range.shifted(-entry.range.begin)});
  }
  return all;
}

void ShardStore::write_weights(int parameter, const at::Tensor& value) {
  const int unit = layout_.parameters()[parameter].unit;
  if (placement(StateKind::kWeights, unit) != policy_.optimizer && layout_.ranks() > 1) {
    for (const Piece& piece : pieces(parameter, policy_.weights)) {
      // Through temporary low bits, so that every rank rounds as the owner does.
      Lease all = lease(StateKind::kWeights, false, piece, Access::kWrite);
      Values rounded = all.values();
      if (has(StateKind::kWeightsLowBits, unit)) {
        rounded.low_bits =
            rounded.stored.new_empty({piece.range.size()}, type(StateKind::kWeightsLowBits, unit));
      }
      assign(rounded, part(value, piece.in_parameter));
    }
  }
  for (const Piece& piece : pieces(parameter, policy_.optimizer))
    assign(lease_masters(piece, Access::kWrite).values(), part(value, piece.in_parameter));
}

void ShardStore::write(StateKind state_kind, int parameter, const at::Tensor& value) {
  for (const Piece& piece :
       pieces(parameter, placement(state_kind, layout_.parameters()[parameter].unit))) {
    const at::Tensor elements = coded(state_kind, part(value, piece.in_parameter));
    lease(state_kind, false, piece, Access::kWrite).tensor().copy_(elements);
  }
}

void ShardStore::write_edit(int parameter, const Values& value) {
  const bool wide = has(StateKind::kWeightsLowBits, layout_.parameters()[parameter].unit);
  if (wide && value.low_bits.defined()) {
    write(StateKind::kWeightsLowBits, parameter, value.low_bits);
  } else if (wide) {
    for (const Piece& piece : pieces(parameter, policy_.optimizer)) {
      carry_low_bits(lease_masters(piece, Access::kUpdate).values(),
                     part(value.stored, piece.in_parameter));
    }
  }
  write(StateKind::kWeights, parameter, value.stored);
}

}  // namespace aliquot
