#include "kernels/device.h"

namespace aliquot {

bool built_with_cuda() {
  return false;
}

const DeviceKernels* cuda_kernels(int /*device*/, std::string& obstacle) {
  obstacle = "it was built without nvcc";
  return nullptr;
}

}  // namespace aliquot
