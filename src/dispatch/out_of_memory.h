// Counts the passes of this process that have run out of memory, on the device or of a budget.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>

namespace aliquot {

void note_out_of_memory();
int64_t out_of_memory_count();

template <class Run>
auto counting_out_of_memory(const Run& run) {
  try {
    return run();
  } catch (const c10::OutOfMemoryError&) {
    note_out_of_memory();
    throw;
  }
}

}  // namespace aliquot
