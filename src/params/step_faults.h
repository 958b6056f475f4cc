#pragma once

#include <ATen/core/Tensor.h>

#include "dispatch/out_of_memory.h"

namespace aliquot {

/// What has gone wrong in this rank's passes since the last step, for which all ranks may skip the
/// next. Gradients updates it under its lock.
class StepFaults {
 public:
  /// Whether every loss was finite since gradients were last cleared. Waits for the device.
  bool losses_were_finite() const { return !finite_.defined() || finite_.item<bool>(); }
  bool ran_out_of_memory() const { return out_of_memory_count != errors_at_step_; }
  /// Whether memory ran out, the optimizer's `zero_grad()` followed, and no gradient came since.
  bool was_abandoned() const { return abandoned_; }

  void note_loss(const at::Tensor& loss) {
    const at::Tensor finite = loss.isfinite().all();
    finite_ = finite_.defined() ? finite_.logical_and(finite) : finite;
  }
  void forget_losses() { finite_.reset(); }
  void note_gradient() {
    errors_at_gradient_ = out_of_memory_count;
    abandoned_ = false;
  }
  void note_zero_grad() { abandoned_ = out_of_memory_count != errors_at_gradient_; }
  void reset() {
    *this = {};
    errors_at_step_ = errors_at_gradient_ = out_of_memory_count;
  }

 private:
  /// On the losses' device; undefined if there has been none.
  at::Tensor finite_;
  /// The process's count of out-of-memory errors at the last step, and at the last gradient.
  int64_t errors_at_step_ = 0;
  int64_t errors_at_gradient_ = 0;
  bool abandoned_ = false;
};

}  // namespace aliquot
