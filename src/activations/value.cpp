#include "activations/value.h"

#include "internals/raw_access.h"
#include "params/sharded_params.h"

namespace aliquot {
namespace {

/// A value's weak pointer keeps its storage's address from being used again.
struct KnownValues {
  std::unordered_map<StorageId, std::weak_ptr<Value>> by_address;
  std::recursive_mutex mutex;
  size_t next_sweep = 0;
  std::atomic<bool> any = false;
};

KnownValues& known_values() {
  static auto* const kKnown = new KnownValues();
  return *kKnown;
}

ValuePtr value_known_as(StorageId address) {
  const auto found = known_values().by_address.find(address);
  ValuePtr value = found == known_values().by_address.end() ? nullptr : found->second.lock();
  return value && storage_id(value->known_as) == address ? value : nullptr;
}

/// `weight.data` has a version counter of its own, which a step does not move.
at::Tensor versioned(const at::Tensor& tensor) {
  const auto tag = find_tag(tensor);
  const auto params = tag ? tag->owner.lock() : nullptr;
  return params ? params->weights().tensor(tag->parameter) : tensor;
}

/// Moves `old`'s saved tensors to a new value of its storage. Gives that, or null if it has none.
ValuePtr succeed(Value& old, const at::Tensor& tensor) {
  old.known_as.reset();
  const std::shared_ptr<Block> block = std::exchange(old.block, {}).lock();
  if (!block) return nullptr;
  auto next = std::make_shared<Value>(tensor);
  know_as(next, tensor.storage());
  next->hold(tensor.storage(), nullptr);
  next->swap = false;
  next->block = block;
  return block->value = next;
}

}  // namespace

Value::Value(const at::Tensor& tensor)
    : bytes(static_cast<int64_t>(tensor.storage().nbytes())),
      device(tensor.device()),
      stamp{version_counter(versioned(tensor))} {}

c10::Storage Value::in_memory() const {
  if (held) return arriving ? c10::Storage() : held;
  return stamp.is_current() ? c10::Storage(known_as.lock()) : c10::Storage();
}

void Value::hold(c10::Storage storage, Ledger* account) {
  held = std::move(storage);
  if (account != nullptr) entry = account->record(Kind::kActivations, bytes);
  step = nullptr;
}

void Value::let_go() {
  copy = nullptr;
  arriving = false;
  held = {};
  entry = {};
}

std::recursive_mutex& values_mutex() {
  return known_values().mutex;
}

bool any_values() {
  return known_values().any;
}

void know_as(const ValuePtr& value, const c10::Storage& storage) {
  KnownValues& known = known_values();
  if (known.by_address.size() >= known.next_sweep) {
    std::erase_if(known.by_address, [](const auto& entry) { return entry.second.expired(); });
    known.next_sweep = 2 * known.by_address.size() + 1024;
  }
  value->known_as = storage.getWeakStorageImpl();
  known.by_address[storage_id(storage)] = value;
  known.any = true;
}

ValuePtr find_value(const at::Tensor& tensor) {
  const ValuePtr value = value_known_as(storage_id(tensor));
  return !value || value->stamp.is_current() ? value : succeed(*value, tensor);
}

ValuePtr value_for(const at::Tensor& tensor) {
  if (ValuePtr found = find_value(tensor)) return found;
  auto value = std::make_shared<Value>(tensor);
  know_as(value, tensor.storage());
  return value;
}

void part_with_value(const at::Tensor& tensor) {
  const ValuePtr old = find_value(tensor);
  if (!old) return;
  if (old->allocation) {
    if (old->copy) old->copy->wait();
    old->let_go();
  } else if (old->read_by_a_step && !old->step) {
    // By an operator, so that a weight is gathered for it.
    const at::NoGradGuard no_grad;
    old->held = whole_storage(tensor.storage()).clone().storage();
  }
  old->stamp = {};
  succeed(*old, tensor);
}

ValuePtr part_with_value(const RawAccess& access) {
  const ValuePtr old = value_known_as(storage_id(access.storage));
  if (!old || !(old->step || old->read_by_a_step || old->allocation)) return nullptr;
  const bool swap = !old->allocation && old->swap.value_or(false);
  const bool needs_contents = old->must_outlast_writes() && access.before;
  // A copy that is still on its way to the tier may have caught some of the write.
  if (old->copy) old->copy->wait();
  if (needs_contents) {
    old->copy = nullptr;
    old->allocation = nullptr;
    old->held = access.before;
  } else if (old->allocation) {
    old->let_go();
  }
  old->stamp = {};
  ValuePtr next = succeed(*old, whole_storage(access.storage));
  if (next) next->swap = swap;
  return next;
}

void follow_object(const at::Tensor& tensor) {
  const ValuePtr value = find_value(tensor);
  if (!value) return;
  // The counter goes with the object, to another storage.
  value->stamp = {};
  const std::shared_ptr<Block> block = value->block.lock();
  if (!block) return;
  for (const auto& weak : block->saves) {
    const std::shared_ptr<Saved> saved = weak.lock();
    if (!saved || tensor_id(saved->object) != tensor_id(tensor)) continue;
    saved->tensor = tensor;
    saved->block = nullptr;
  }
}

}  // namespace aliquot
