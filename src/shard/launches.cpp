#include "shard/launches.h"

#include <c10/core/DeviceGuard.h>

#include "base/error.h"
#include "internals/streams.h"

namespace aliquot {
namespace {

std::array<std::atomic<const DeviceKernels*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> kernels_by_type;

const DeviceKernels* load_cuda_kernels(at::Device device) {
  std::string obstacle;
  const c10::DeviceGuard guard(device);
  const DeviceKernels* kernels = cuda_kernels(device.index(), obstacle);
  if (kernels == nullptr) {
    notice(concat("Aliquot's CUDA kernels cannot run (", obstacle,
                  "); torch's operators will do the update, more slowly"));
  }
  return kernels;
}

}  // namespace

const DeviceKernels* device_kernels(at::Device device) {
  if (device.is_cpu() || chosen_kernels() == nullptr) return nullptr;
  if (!device.is_cuda()) return kernels_by_type.at(static_cast<size_t>(device.type()));
  static const DeviceKernels* const kCuda = load_cuda_kernels(device);
  return kCuda;
}

void register_device_kernels(at::DeviceType type, const DeviceKernels* kernels) {
  kernels_by_type.at(static_cast<size_t>(type)) = kernels;
}

DeviceQueue current_queue(at::Device device) {
  return {device.index(), current_stream(device).native_handle()};
}

}  // namespace aliquot
