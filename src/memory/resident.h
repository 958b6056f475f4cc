// What the system says of this process's memory.
#pragma once

#include <c10/core/Device.h>

namespace aliquot {

/// What the process holds on `device`. On a CPU: private pages, and those of libraries and other
/// files, but not shared memory. On an accelerator: its tensors.
int64_t resident_bytes(c10::Device device);

/// How much of a block of the host's memory counts in `resident_bytes`.
int64_t resident_part(const void* data, int64_t bytes);

/// What the process could still add before the machine, or its control group, runs out.
int64_t available_bytes();

}  // namespace aliquot
