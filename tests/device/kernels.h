#pragma once

namespace late {

/// Without them the engine does its arithmetic with ATen, as on a GPU in a build without nvcc.
void use_kernels(bool used);

}  // namespace late
