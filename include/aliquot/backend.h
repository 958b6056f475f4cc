// How ranks that are started from C++ connect their accelerators. For CUDA, link Aliquot::nccl,
// which calls `register_backend` by itself.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace aliquot {

/// A group of ranks that needs a back end of its own, as this rank sees it.
struct BackendSettings {
  /// No other group uses it.
  c10::intrusive_ptr<c10d::Store> store;
  std::string name;
  /// The group's ranks in the job, and this one's index among them.
  std::vector<int> ranks;
  int rank = 0;
  c10::Device device;
  std::chrono::milliseconds timeout;
};

/// Collective over the group. Waiting for the back end's Work must order the current stream, and
/// not block the thread, as with NCCL.
using BackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(const BackendSettings&)>;

/// Call it before `prepare`.
void register_backend(c10::DeviceType type, BackendFactory factory);

}  // namespace aliquot
