// Starts an accelerator's kernels on the current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/device.h"

namespace aliquot {

/// Null for a CPU, and where ATen must do the arithmetic.
const DeviceKernels* device_kernels(at::Device device);
/// For a kind of device other than CUDA, before its first model is prepared.
void register_device_kernels(at::DeviceType type, const DeviceKernels* kernels);

DeviceQueue current_queue(at::Device device);

/// Calls `launch` with as many of `items` at a time as fit, and the index of the first.
template <class Item, class Launch>
void in_launches(const std::vector<Item>& items, const Launch& launch) {
  for (const Range range : split({0, std::ssize(items)}, LaunchList<Item>::kMost)) {
    LaunchList<Item> list{static_cast<int>(range.size())};
    std::copy_n(items.begin() + range.begin, range.size(), list.items.begin());
    launch(list, range.begin);
  }
}

}  // namespace aliquot
