#include "activations/limits.h"

#include "base/error.h"
#include "memory/resident.h"

namespace aliquot {

int64_t MemoryLimits::free_beside(const Meter& meter) const {
  if (!device.is_cpu())
    return process - resident_bytes(device) - (state_to_come ? state_to_come() : 0);
  const int64_t uncounted = meter.uncounted();
  // The allocator keeps freed pages up to a peak that was set when there was more room.
  if (uncounted + meter.live() + Meter::cached_bytes() > process) Meter::release_cached_pages();
  return std::min(tensors, process - uncounted) - meter.live();
}

tiles::Workspace::Bounds MemoryLimits::for_tiles(std::function<int64_t()> free_bytes) const {
  const auto advice = [budget = budget, tensors = tensors](int64_t bytes) {
    // A kernel's scratch space, and the tensors around it, take about as much again.
    const int64_t smallest = round_up(budget - tensors + 2 * bytes + bytes / 4, kMiB);
    return concat(", but memory=", format_bytes(budget), " leaves ", format_bytes(tensors),
                  " for tensors; the smallest that would do is ", smallest / kMiB,
                  " MiB. Give that, or use a smaller input. The gradients may be incomplete, so "
                  "call zero_grad() before going on");
  };
  return {std::move(free_bytes), tensors, INT64_MAX, advice};
}

}  // namespace aliquot
