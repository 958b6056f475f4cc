#include "checkpoint/contents.h"

#include <ATen/ops/from_blob.h>

#include "base/error.h"
#include "base/transformed.h"
#include "checkpoint/parts.h"
#include "io/direct_file.h"

namespace aliquot {
namespace {

std::vector<Range> into_slices(Range range, at::ScalarType type) {
  return split(range, kSliceBytes / static_cast<int64_t>(c10::elementSize(type)));
}

/// Cuts `range` of a rank's part into slices, and gives where each lies in the part and the whole.
void for_each_slice(const LocalShard& local_shard, const Shape& order, Range range,
                    at::ScalarType type, const std::function<void(Range own, Range whole)>& use) {
  Range own{0, range.begin};
  for (const Range piece : ranges_in_whole(local_shard, order, range)) {
    for (const Range whole : into_slices(piece, type)) {
      own = {own.end, own.end + whole.size()};
      use(own, whole);
    }
  }
}

void copy_exactly(const at::Tensor& target, const Values& values) {
  if (values.low_bits.defined() && values.stored.is_cpu()) {
    sum({target}, {{values}});
  } else {
    target.copy_(values.low_bits.defined() ? widen(values) : values.stored);
  }
}

}  // namespace

at::Tensor Contents::Part::copy_to(void* out) const {
  at::Tensor target = at::from_blob(out, {range.size()}, at::TensorOptions(type));
  fill(target);
  return target;
}

void Contents::add_shards(const std::string& key, Shards& shards, StateKind state_kind,
                          int parameter, const Shape& order, bool trained) {
  const ShardStore& store = shards.store();
  const Layout& layout = store.layout();
  const Layout::Parameter& entry = layout.parameters()[parameter];
  const LocalShard& local_shard = shards.local_shard(parameter);
  if (!local_shard.first) return;
  const bool low_bits =
      state_kind == StateKind::kWeights && store.has(StateKind::kWeightsLowBits, entry.unit);
  const bool exact = local_shard.is_whole() ? low_bits : trained;
  const at::ScalarType kept = store.type(state_kind, entry.unit);
  at::ScalarType type = exact ? exact_type(kept) : kept;
  if (store.is_coded(state_kind)) type = at::kFloat;
  const bool ready = type == kept && store.device().is_cpu() && !store.is_offloaded(state_kind);
  const Shape saved_order = local_shard.is_whole() ? order : split_outermost(local_shard);
  divided_[key] = {dtype_name(type, key), local_shard.whole_shape, saved_order};
  if (saved_order != order) return add_regrouped(key, shards, state_kind, parameter, type);
  for (const int span : entry.spans) {
    const Range piece = layout.piece(span, store.rank()).shifted(-entry.range.begin);
    for_each_slice(local_shard, order, piece, type, [&](Range own, Range whole) {
      const auto lease = [=, &store, bucket = layout.spans()[span].bucket,
                          range = own.shifted(entry.range.begin)] {
        return store.lease(state_kind, low_bits && exact, bucket, range, Access::kRead);
      };
      const auto fill = [lease, state_kind, &store](const at::Tensor& target) {
        Lease held = lease();
        const Values values = held.values();
        copy_exactly(target, {store.decoded(state_kind, values.stored), values.low_bits});
      };
      parts_.push_back({{key, whole}, type, fill, ready ? lease().tensor() : at::Tensor()});
    });
  }
}

// A rank's own pieces would be a short range of every row. So the data group's ranks take such
// parts in turn, and read the whole part when its first slice is asked for.
void Contents::add_regrouped(const std::string& key, Shards& shards, StateKind state_kind,
                             int parameter, at::ScalarType type) {
  if (regrouped_++ % shards.communicator().size() != shards.communicator().rank()) return;
  const Layout::Parameter& entry = shards.layout().parameters()[parameter];
  const LocalShard& local_shard = shards.local_shard(parameter);
  const Shape order = split_outermost(local_shard);
  const auto read = [=, &shards, &entry] {
    const bool widened =
        state_kind == StateKind::kWeights && type != shards.store().type(state_kind, entry.unit);
    const at::Tensor flat = widened ? widen(shards.read_weights(parameter))
                                    : shards.read(state_kind, entry.unit, entry.range);
    return flat_in_order(shards.store().decoded(state_kind, flat).view(entry.shape), order);
  };
  const auto held = std::make_shared<at::Tensor>();
  for_each_slice(local_shard, order, {0, entry.numel()}, type, [&](Range own, Range whole) {
    const auto fill = [=](const at::Tensor& target) {
      if (!held->defined()) *held = read();
      target.copy_(part(*held, own));
      if (own.end < held->numel()) return;
      const auto bytes = static_cast<int64_t>(held->nbytes());
      held->reset();
      trim_heap_after(bytes);
    };
    parts_.push_back({{key, whole}, type, fill});
  });
}

void Contents::add_tensor(const std::string& key, const at::Tensor& tensor, const Shape& order) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_meta() ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    fail("'", key, "' is not a plain dense tensor with values, so it cannot be saved");
  }
  const TensorType type{dtype_name(tensor.scalar_type(), key), tensor.sizes().vec(), order};
  if (!own_.emplace(key, type).second) fail("two tensors would be saved as '", key, "'");
  const at::Tensor flat = flat_in_order(tensor.detach().resolve_conj().resolve_neg(), order);
  for (const Range range : into_slices({0, flat.numel()}, flat.scalar_type())) {
    const at::Tensor elements = part(flat, range);
    const auto fill = [elements](const at::Tensor& target) { target.copy_(elements); };
    const at::Tensor ready = elements.is_cpu() ? elements : at::Tensor();
    parts_.push_back({{key, range}, flat.scalar_type(), fill, ready});
  }
}

void Contents::add_document(const std::string& key, const Document& document) {
  if (document.json.empty()) return;
  auto* text = const_cast<char*>(document.json.data());
  add_tensor(key, at::from_blob(text, {std::ssize(document.json)}, at::kByte).clone());
  for (const auto& [name, tensor] : document.tensors) {
    const bool dense = tensor.layout() == at::kStrided && !tensor.is_nested() &&
                       tensor.is_non_overlapping_and_dense();
    add_tensor(concat(key, "/", name), tensor, dense ? memory_order(tensor) : Shape());
  }
}

void Contents::copy_aside(const ShardStore& store) {
  Ledger& ledger = *store.tiers().cpu_ledger();
  if (store.policy().locations.farthest() == Location::kDisk)
    return copy_to_tier(*store.tier(Location::kDisk), ledger);
  // Only the CPU reads the copy, so it need not be pinned.
  constexpr int64_t kAlignment = 64;
  int64_t bytes = 0;
  for (const Part& part : parts_) bytes += round_up(part.bytes(), kAlignment);
  copy_ = allocate(ledger, Kind::kBuffers, bytes, at::kByte, at::kCPU);
  auto* next = static_cast<std::byte*>(copy_.tensor.data_ptr());
  for (Part& part : parts_) {
    part.ready = part.copy_to(next);
    part.fill = nullptr;
    next += round_up(part.bytes(), kAlignment);
  }
}

void Contents::copy_to_tier(Tier& tier, Ledger& ledger) {
  int64_t bytes = 0;
  for (const Part& part : parts_) bytes += round_up(part.bytes(), kBlockBytes);
  const std::shared_ptr<Allocation> allocation = tier.reserve(Kind::kBuffers, bytes);
  // One half is filled while the other is written.
  const Buffer scratch = allocate(ledger, Kind::kBuffers, 2 * kSliceBytes, at::kByte, at::kCPU);
  std::array<std::unique_ptr<Copy>, 2> writes;
  int64_t offset = 0;
  size_t half = 0;
  for (Part& part : parts_) {
    if (writes.at(half)) writes.at(half)->wait();
    void* out = static_cast<std::byte*>(scratch.tensor.data_ptr()) + half * kSliceBytes;
    writes.at(half) = allocation->write(offset, part.copy_to(out));
    part.fill = [allocation, offset](const at::Tensor& target) {
      allocation->read(offset, target)->wait();
    };
    part.ready.reset();
    offset += round_up(part.bytes(), kBlockBytes);
    half = 1 - half;
  }
  for (const auto& write : writes) {
    if (write) write->wait();
  }
}

std::vector<OutgoingSlice> Contents::slices() const {
  return transformed(parts_, [](const Part& part) {
    const auto bytes = [&part](void* scratch) {
      return (part.ready.defined() ? part.ready : part.copy_to(scratch)).const_data_ptr();
    };
    return OutgoingSlice{{part.key, part.range}, bytes};
  });
}

}  // namespace aliquot
