#pragma once

#include <ATen/core/Tensor.h>

#include "memory/ledger.h"

namespace aliquot {

/// A flat tensor and its line in the ledger.
struct Buffer {
  at::Tensor tensor;
  Ledger::Entry entry;
};

/// Zeroed. If memory runs out, the error says what the ledger holds.
Buffer allocate(Ledger& ledger, Kind kind, int64_t size, at::ScalarType type, at::Device device);

/// Hands memory that malloc is keeping for later back to the system.
void trim_heap();

}  // namespace aliquot
