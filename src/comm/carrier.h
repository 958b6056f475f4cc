// What the services that move whole tensors have in common.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include "comm/group.h"
#include "internals/streams.h"

namespace aliquot {

/// For the worker thread. A second team of threads would compete with the one that is computing.
void keep_to_this_thread();

/// Waits for `point`, and throws if the alarm is raised first.
void await(const StreamPoint& point, const Alarm& alarm);

/// A tensor without its numbers.
struct Cargo {
  at::ScalarType type = at::kByte;
  std::vector<int64_t> sizes = {};

  auto fields() { return std::tie(type, sizes); }
  bool operator==(const Cargo&) const = default;
  int64_t bytes() const;
};

inline Cargo cargo_of(const at::Tensor& tensor) {
  return {tensor.scalar_type(), tensor.sizes().vec()};
}

/// A wire among one group's ranks, for tensors of any size. Its services share one worker thread.
class Carrier {
 public:
  /// Room that an exchange has beyond `capacity`.
  static constexpr int64_t kSpareBytes = 64;

  /// Collective. Uses shared memory if it `may_share` and there is enough, and else `backend`.
  /// `span` is as Mesh::span, for a wire of that capacity.
  Carrier(const Channel& channel, at::Device device, bool may_share,
          const std::function<BackendPtr()>& backend,
          const std::function<int64_t(Wire&, int64_t)>& span);

  at::Device device() const { return device_; }
  /// The most bytes of a tensor that go in one exchange.
  int64_t capacity() const { return capacity_; }
  Wire& wire() const { return *wire_; }
  bool shares_memory() const { return shares_memory_; }
  int64_t buffer_bytes() const { return buffer_bytes_; }

  /// On the worker. Runs `body` unseen by autograd, and returns once the device is done too.
  void run(const std::function<void()>& body) const;
  at::Tensor allocate(const Cargo& cargo) const;
  /// On the thread that takes a tensor which the worker allocated.
  void hand_over(const at::Tensor& tensor) const;

  /// The bytes of a dense tensor, flat; a view if it is contiguous.
  static at::Tensor bytes(const at::Tensor& tensor);

 private:
  Alarm& alarm_;
  at::Device device_;
  int64_t capacity_;
  std::unique_ptr<Wire> wire_;
  bool shares_memory_ = false;
  int64_t buffer_bytes_ = 0;
  std::optional<c10::Stream> stream_;
};

}  // namespace aliquot
