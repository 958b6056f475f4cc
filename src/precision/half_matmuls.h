// Matmuls in bf16 and fp16 on CPUs that have no instructions for them.
//
// Torch's own fallback sums in fp32 and rounds once, with loops that are 3 to 100 times slower than
// its fp32 matmuls. This gives the same values, up to the order of the sums, by upcasting a block
// at a time.
#pragma once

namespace aliquot {

/// Registers the kernels for good. They apply on the threads whose stack has a CastLayer.
void speed_up_half_matmuls();

}  // namespace aliquot
