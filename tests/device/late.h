// A simulated accelerator on host memory, which runs all work as late as CUDA may.
#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <string>
#include <vector>

namespace late {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

struct Bytes {
  const void* data = nullptr;
  size_t size = 0;
};

/// Queues `body`, which runs later on the stream's own thread and so must not wait for the device.
/// Like a kernel, it should hold pointers and not tensors. What it throws, the next wait raises.
C10_EXPORT void launch(c10::Stream stream, std::string name, std::vector<Bytes> reads,
                       std::vector<Bytes> writes, std::function<void()> body);

}  // namespace late
