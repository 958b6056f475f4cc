// The engine's back ends for accelerators, and the program's own process groups.
#include <c10/core/DeviceGuard.h>

#include <future>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/transformed.h"
#include "comm/c10d.h"

namespace aliquot {

void connect_backend(const DeviceBackend& which) {
  const c10::DeviceGuard guard(which.device);
  which.backend->eagerConnectSingleDevice(which.device);
}

// All at once: freeing a communicator waits for the device, on which another may still be spinning.
void abort_backends(const std::vector<DeviceBackend>& all) {
  const auto aborts = transformed(all, [](const DeviceBackend& each) {
    return std::async(std::launch::async, [&each] {
      const c10::DeviceGuard guard(each.device);
      each.backend->abort();
    });
  });
  for (const std::future<void>& abort : aborts) abort.wait();
}

int process_group_size(const c10::IValue& group) {
  return group.toCustomClass<c10d::ProcessGroup>()->getSize();
}

void wait_for_work(const c10::IValue& result) {
  if (!result.isCustomClass()) return;
  if (const auto work = result.toCustomClass<c10d::Work>()) work->wait();
}

UserCommunicator communicator_of(const c10::IValue& group, at::DeviceType type) {
  const auto backend = group.toCustomClass<c10d::ProcessGroup>()->getBackend(type);
  UserCommunicator found{concat(backend->getGroupUid(), "/", backend->getSize()),
                         backend->getSize()};
  try {
    const auto options = backend->getBackendOptions();
    found.timeout = options->timeout;
    // Groups that one call has split off another may have the same name, but no rank in common.
    const std::vector<uint64_t>& ranks = options->global_ranks_in_group;
    if (!ranks.empty()) found.name += concat("/", ranks.front());
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a back end need not have options
  }
  return found;
}

}  // namespace aliquot
