// What P2P and TensorGroup share: a Transport for tensors that are larger than its buffers.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "comm/mesh.h"
#include "internals/streams.h"

namespace aliquot {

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
};

inline TensorHeader header_of(const at::Tensor& tensor) {
  return {tensor.scalar_type(), tensor.sizes().vec()};
}

/// A Transport among one group's ranks, with the size of the chunks that its users cut tensors
/// into. The services that share it must share one worker thread.
class ChunkedTransport {
 public:
  /// What an exchange may carry beyond `capacity`, for a header.
  static constexpr int64_t kSpareBytes = 64;

  /// Collective. Uses shared memory if the mesh allows it and there is enough, and else c10d.
  ChunkedTransport(Mesh& mesh, const Job& job, const Communicator& communicator, at::Device device);

  at::Device device() const { return device_; }
  /// The most bytes of a tensor that go in one exchange.
  int64_t capacity() const { return capacity_; }
  Transport& transport() const { return *transport_; }
  bool shares_memory() const { return shares_memory_; }
  int64_t buffer_bytes() const { return buffer_bytes_; }

  /// On the worker. Runs `body` unseen by autograd, and returns once the device is done too.
  void run(const std::function<void()>& body) const;
  at::Tensor allocate(const TensorHeader& header) const;
  /// Tensor::record_stream, for the thread that takes a tensor which the worker allocated.
  void record_use(const at::Tensor& tensor) const;

  /// The bytes of a dense tensor, flat; a view if it is contiguous.
  static at::Tensor bytes(const at::Tensor& tensor);

 private:
  Alarm& alarm_;
  at::Device device_;
  int64_t capacity_;
  std::unique_ptr<Transport> transport_;
  bool shares_memory_ = false;
  int64_t buffer_bytes_ = 0;
  std::optional<c10::Stream> stream_;
};

}  // namespace aliquot
