#include "memory/pooling.h"

#include "memory/allocator.h"

namespace aliquot {

Pooling::Pooling() {
  process_wide<CpuAllocator>().install();
  ++process_wide<CpuAllocator>().poolings;
}

Pooling::~Pooling() {
  if (--process_wide<CpuAllocator>().poolings == 0) trim();
}

void Pooling::end_step() {
  constexpr int kIdleSteps = 8;  // Several models may take their steps in turn.
  process_wide<CpuAllocator>().age_arena(kIdleSteps);
}

void Pooling::trim() {
  process_wide<CpuAllocator>().age_arena(0);
}

Unpooled::Unpooled() {
  ++process_wide<CpuAllocator>().pauses;
}

Unpooled::~Unpooled() {
  --process_wide<CpuAllocator>().pauses;
}

}  // namespace aliquot
