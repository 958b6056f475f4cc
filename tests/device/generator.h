// Generators whose state is a seed and an offset, as with CUDA's.
#pragma once

#include <ATen/core/Generator.h>

namespace late {

at::Generator make_generator();
const at::Generator& default_generator();

/// Advances it, and gives the seed of a CPU generator for one operator.
uint64_t draw_seed(at::Generator generator);

}  // namespace late
