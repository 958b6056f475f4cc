// Matmuls in bf16 and fp16 on CPUs that have no instructions for them.
//
// Torch's own fallback sums in fp32 and rounds once, with loops that are 3 to 100 times slower than
// its fp32 matmuls. Upcasting a block at a time gives the same values, up to the sums' order.
#pragma once

namespace aliquot {

/// Registers the kernels for good. They apply on the threads whose stack has a CastLayer.
void speed_up_half_matmuls();

}  // namespace aliquot
