#include "params/buffer_backup.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/where.h>

#include "dispatch/layer.h"
#include "internals/keys.h"
#include "internals/storage.h"

namespace aliquot {
namespace {

/// An expanded buffer cannot be written, by a pass or by `restore`.
bool can_back_up(const at::Tensor& buffer) {
  return buffer.layout() == at::kStrided && !buffer.is_meta() && !buffer.is_quantized() &&
         !buffer.is_inference() && buffer.is_non_overlapping_and_dense() && !find_tag(buffer);
}

bool have_same_geometry(const at::Tensor& copy, const at::Tensor& buffer) {
  return copy.defined() && copy.sizes() == buffer.sizes() && copy.dtype() == buffer.dtype() &&
         copy.device() == buffer.device();
}

}  // namespace

void BufferBackup::reset(NamedTensors buffers) {
  const std::lock_guard lock(mutex_);
  buffers_ = std::move(buffers);
  reset();
}

void BufferBackup::distrust() {
  State trusted = State::kAtStart;
  state_.compare_exchange_strong(trusted, State::kProvisional);
}

void BufferBackup::take() {
  if (is_taken()) return;
  const std::lock_guard lock(mutex_);
  if (is_taken()) return;
  copy_buffers();
  state_ = State::kProvisional;
}

void BufferBackup::take_at_start(NamedTensors buffers) {
  const std::lock_guard lock(mutex_);
  if (state_ == State::kAtStart) return;
  buffers_ = std::move(buffers);
  copy_buffers();
  state_ = State::kAtStart;
}

void BufferBackup::copy_buffers() {
  const Unintercepted plain;
  const at::NoGradGuard no_grad;
  for (const auto& [name, buffer] : buffers_) {
    announce_unseen_read(buffer);
    at::Tensor& copy = copies_[name];
    if (!can_back_up(buffer)) {
      copy.reset();
    } else if (have_same_geometry(copy, buffer)) {
      copy.copy_(buffer);
    } else {
      copy = buffer.clone();
    }
  }
}

void BufferBackup::restore(const NamedTensors& buffers, const at::Tensor& condition) {
  const std::lock_guard lock(mutex_);
  if (!is_taken()) return;
  const bool provisional = state_ == State::kProvisional;
  for (const auto& [name, buffer] : buffers) {
    announce_unseen_read(buffer);
    at::Tensor copy = copies_[name];
    if (!can_back_up(buffer) || !have_same_geometry(copy, buffer)) continue;
    if (provisional && c10::isFloat8Type(buffer.scalar_type())) continue;
    if (provisional) copy = at::where(buffer.isfinite(), buffer, copy);
    // An alias has its own version counter, so a graph that has saved the buffer stays usable.
    at::Tensor target = buffer.variable_data();
    if (condition.defined() && condition.device() == target.device()) {
      at::where_out(target, condition, copy, target);
    } else if (!condition.defined() || condition.item<bool>()) {
      target.copy_(copy);
    }
  }
}

}  // namespace aliquot
