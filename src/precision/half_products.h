// Matrix products in bf16 and fp16 on CPUs that have no instructions for them.
//
// Torch's own fallback sums in fp32 and rounds once, with loops that are 3 to 100 times slower than
// its fp32 products. This gives the same numbers, up to the order of the sums, by widening a block
// at a time.
#pragma once

namespace aliquot {

/// From now on, on the threads whose stack has a CastLayer.
void speed_up_half_products();

}  // namespace aliquot
