#pragma once

#include <ATen/core/Tensor.h>

#include "memory/ledger.h"

namespace aliquot {

/// A flat tensor and its line in the ledger.
struct Buffer {
  at::Tensor tensor;
  Ledger::Entry entry;
};

/// A zeroed buffer of `size` elements. If memory runs out, the error says what the ledger holds.
Buffer allocate(Ledger& ledger, Kind kind, int64_t size, at::ScalarType type, at::Device device);

/// A dense tensor's memory, flat.
at::Tensor bytes_of(const at::Tensor& tensor);

/// The checksum of a dense CPU tensor's bytes.
uint64_t checksum_of(const at::Tensor& tensor);
/// A checksum of those pages of a block that are in memory, so that one which was never written
/// costs neither time nor memory.
uint64_t checksum_of_touched(const void* data, size_t bytes);

/// Hands memory that malloc and the arena are keeping for later back to the system.
void trim_heap();
/// Calls `trim_heap` once enough `bytes` have passed through the heap since the last time. glibc
/// seldom reuses the hole that an aligned block leaves, so making and freeing many tensors can take
/// all their memory.
void trim_heap_after(int64_t bytes);

}  // namespace aliquot
