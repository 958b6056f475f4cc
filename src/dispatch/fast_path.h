// Boxing an operator's arguments for the stack costs about as much as a small kernel. So the most
// common operators have typed kernels, which go straight to torch if all layers ignore the call.
#pragma once

#include <torch/library.h>

namespace aliquot {

/// `library` is ATen's, for the key of the stack.
void register_fast_paths(torch::Library& library);

}  // namespace aliquot
