#include "params/edit_buffer.h"

#include "internals/storage.h"
#include "params/weight_locks.h"

namespace aliquot {

Buffer EditBuffer::allocate_weights(int parameter) const {
  const at::Tensor& meta = tensors_.local_meta(parameter);
  return allocate(*tensors_.shards().store().ledger(), Kind::kBuffers, meta.numel(),
                  meta.scalar_type(), meta.device());
}

WriteBuffer& EditBuffer::start(int parameter, Edit edit) {
  const std::lock_guard lock(mutex_);
  residency_.require_available(parameter);
  std::unique_ptr<WriteBuffer>& buffer = slots_[parameter].buffer;
  if (!buffer) {
    numpy_.refuse_lost_write(parameter);
    const at::Tensor current = tensors_.read_shards(parameter);
    Buffer weights = numpy_.take(parameter);
    if (!weights.tensor.defined()) weights = allocate_weights(parameter);
    residency_.redirect(parameter, weights.tensor.copy_(current));
    if (!residency_.is_guarded()) numpy_.watch(parameter, {current, {}});
    bytes_ += static_cast<int64_t>(weights.tensor.nbytes());
    buffer = std::make_unique<WriteBuffer>(WriteBuffer{std::move(weights)});
  }
  buffer->edit = std::max(buffer->edit, edit);
  return *buffer;
}

void EditBuffer::expose(int parameter, Exposure exposure) {
  for (int other = 0; other < tensors_.count(); ++other) {
    if (other != parameter && slots_[other].exposure == Exposure::kArray &&
        !numpy_.has_array(other))
      notice_raw_write(other);
  }
  start(parameter, Edit::kNone);
  hold(parameter);
  if (slots_[parameter].opened) note_touched(parameter);
  slots_[parameter].exposure = std::max(slots_[parameter].exposure, exposure);
}

void EditBuffer::add_low_bits(int parameter) {
  WriteBuffer& buffer = *find(parameter);
  if (buffer.low_bits.tensor.defined() || !tensors_.has_master(parameter)) return;
  const Values shared = tensors_.shards().read_weights(parameter);
  buffer.low_bits =
      tensors_.shards().store().new_buffer(shared.low_bits.numel(), shared.low_bits.scalar_type());
  carry_low_bits({shared.stored, buffer.low_bits.tensor.copy_(shared.low_bits)},
                 buffer.weights.tensor);
}

void EditBuffer::write_whole(int parameter, const WholeEdit& edit) {
  if (tensors_.is_empty(parameter)) return;
  const at::Tensor local = tensors_.local_elements(parameter, edit.values);
  WriteBuffer& buffer = start(parameter, Edit::kAny);
  buffer.low_bits = {};
  buffer.low_bits_source = edit.source;
  if (local.dtype() != buffer.weights.tensor.dtype()) add_low_bits(parameter);
  assign(buffer.values(), local);
}

void EditBuffer::adopt(int parameter, const std::weak_ptr<ShardedParams>& owner) {
  const at::Tensor& local = tensors_.tensor(parameter);
  const at::Tensor value = tensors_.flatten(parameter, local.detach());
  // Memory that arrays of the old value point to is neither reused nor watched.
  numpy_.take(parameter);
  WriteBuffer& buffer = start(parameter, Edit::kAny);
  numpy_.take(parameter);
  // Whoever kept the old `parameter.data`, perhaps to put it back, must keep its old value.
  const bool exported = is_exported(residency_.storage(parameter));
  detach_storage(residency_.storage(parameter), buffer.weights.tensor);
  if (exported) buffer.weights = allocate_weights(parameter);
  buffer.low_bits = {};
  const c10::Storage storage = new_storage(static_cast<int64_t>(value.nbytes()), value.device());
  local.set_data(view_storage(storage, value.scalar_type(), tensors_.local_meta(parameter)));
  residency_.attach(parameter, storage, owner, buffer.weights.tensor.copy_(value));
}

void EditBuffer::notice_raw_write(int parameter) {
  WriteBuffer* buffer = find(parameter);
  if (buffer == nullptr || buffer->edit != Edit::kNone) return;
  const at::Tensor shared = tensors_.read_shards(parameter);
  if (!buffer->weights.tensor.view(at::kByte).equal(shared.view(at::kByte))) {
    buffer->edit = Edit::kAny;
  } else if (!slots_[parameter].opened) {
    drop(parameter);
  }
}

void EditBuffer::notice_array_write(int parameter) {
  Shards& shards = tensors_.shards();
  // A bf16 master weight is the weight plus its low bits, so it follows by itself.
  if (shards.layout().parameters()[parameter].format != Format::kF16) return;
  const Values values = shards.read_weights(parameter);
  if (!values.low_bits.defined() || find(parameter) != nullptr) return;
  if (values.low_bits.to(at::kHalf).equal(values.stored)) return;
  WriteBuffer& buffer = start(parameter, Edit::kAny);
  add_low_bits(parameter);
  buffer.low_bits.tensor.copy_(widen(values));
  buffer.low_bits_source = EditSource::kExact;
}

void EditBuffer::drop(int parameter) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[parameter];
  if (!slot.buffer) return;
  slot.exposure = Exposure::kNone;
  if (std::exchange(slot.held, false)) residency_.reshard(parameter);
  Buffer weights = std::move(std::exchange(slot.buffer, nullptr)->weights);
  if (slot.opened) {
    slot.buffer = std::make_unique<WriteBuffer>(WriteBuffer{std::move(weights)});
    slot.buffer->weights.tensor.copy_(tensors_.read_shards(parameter));
    numpy_.accept_changes(parameter);
    return;
  }
  bytes_ -= static_cast<int64_t>(weights.tensor.nbytes());
  residency_.redirect(parameter, {});
  numpy_.watch(parameter, std::move(weights));
}

void EditBuffer::open(const std::vector<int>& parameters) {
  const WeightWriteLock alone;
  // All that may throw comes first, so that a failure leaves nothing unsharded.
  for (const int parameter : parameters) {
    if (!tensors_.is_empty(parameter) && !slots_[parameter].opened) start(parameter, Edit::kNone);
  }
  for (const int parameter : parameters) {
    if (!tensors_.is_empty(parameter) && !std::exchange(slots_[parameter].opened, true))
      residency_.unshard(parameter, false);
  }
  if (depth_++ == 0) touched_.clear();
}

void EditBuffer::close() {
  if (--depth_ > 0) return;
  for (int parameter = 0; parameter < tensors_.count(); ++parameter) {
    if (std::exchange(slots_[parameter].opened, false)) residency_.reshard(parameter);
  }
}

}  // namespace aliquot
