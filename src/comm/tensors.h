// What the threads that move tensors need to know and to do.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include "comm/alarm.h"
#include "internals/keys.h"
#include "internals/streams.h"

namespace aliquot {

/// The caller's dispatch modes and autograd see nothing while this lives.
class AsOnNewThread {
  ForcedKeys keys_{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
};

/// Runs `body` on the calling worker thread: without OpenMP threads, and on `device` and `stream`.
/// Torch's errors come out as Error.
void run_on_worker(at::Device device, const std::optional<c10::Stream>& stream,
                   const std::function<void()>& body);

/// Waits for `point`, and throws if the alarm is raised first.
void await(const StreamPoint& point, const Alarm& alarm);

/// What a receiver must know to allocate a tensor.
struct TensorHeader {
  at::ScalarType type = at::kByte;
  std::vector<int64_t> sizes = {};

  auto fields() { return std::tie(type, sizes); }
  bool operator==(const TensorHeader&) const = default;
  int64_t bytes() const;
  /// A memory budget counts the tensor, but cannot refuse it: the sender has gone ahead.
  at::Tensor allocate(at::Device device) const;
};

inline TensorHeader header_of(const at::Tensor& tensor) {
  return {tensor.scalar_type(), tensor.sizes().vec()};
}

/// The bytes of a dense tensor, flat; a view if it is contiguous.
at::Tensor flat_bytes(const at::Tensor& tensor);

}  // namespace aliquot
