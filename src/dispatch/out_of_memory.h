// Counts the passes of this process that have run out of memory, on the device or of a budget.
#pragma once

#include <cstdint>

namespace aliquot {

void note_out_of_memory();
int64_t out_of_memory_count();

}  // namespace aliquot
