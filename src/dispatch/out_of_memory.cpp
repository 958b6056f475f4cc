#include "dispatch/out_of_memory.h"

#include <atomic>

namespace aliquot {
namespace {

std::atomic<int64_t> out_of_memory_errors = 0;

}  // namespace

void note_out_of_memory() {
  ++out_of_memory_errors;
}

int64_t out_of_memory_count() {
  return out_of_memory_errors;
}

}  // namespace aliquot
