#pragma once

#include <ATen/ops/empty.h>

#include "internals/streams.h"

namespace aliquot {

/// A small tensor on its way to the host, behind the current stream. Once the host has waited for
/// any later work of that stream, reading it costs no further wait.
class AsyncRead {
 public:
  explicit AsyncRead(const at::Tensor& tensor) : values_(tensor) {
    if (tensor.is_cpu()) return;
    values_ = at::empty(tensor.sizes(), tensor.options().device(at::kCPU).pinned_memory(true));
    values_.copy_(tensor, /*non_blocking=*/true);
    arrived_ = StreamPoint(tensor.device());
  }

  /// Waits if it has yet to arrive.
  const at::Tensor& get() const {
    if (!arrived_.reached()) arrived_.wait();
    return values_;
  }

 private:
  at::Tensor values_;
  StreamPoint arrived_{at::kCPU};
};

}  // namespace aliquot
