#pragma once

#include <c10/util/Exception.h>

#include <atomic>

namespace aliquot {

/// How many passes of this process have run out of memory, on the device or of a budget.
inline std::atomic<int64_t> out_of_memory_count = 0;

template <class Run>
auto counting_out_of_memory(const Run& run) {
  try {
    return run();
  } catch (const c10::OutOfMemoryError&) {
    ++out_of_memory_count;
    throw;
  }
}

}  // namespace aliquot
