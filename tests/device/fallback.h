#pragma once

namespace late {

/// Gives the device every operator that the CPU has a kernel for and that it does not have yet. A
/// mere fallback would lose to composite kernels, which CUDA does not use.
void adopt_cpu_kernels();

}  // namespace late
