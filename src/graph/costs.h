// The work of an operator's call, from its shapes alone, so that it is the same on every run.
#pragma once

#include "dispatch/call.h"

namespace aliquot {

/// Rough figures for a kind of device, of which only the ratios matter. Bytes are per second.
struct Speeds {
  double flops;
  double memory_bytes;
  double link_bytes;
  double seconds_a_call;
};

Speeds speeds_of(at::Device device);

struct OperatorWork {
  /// Of matmuls, convolutions and attention; 0 for an operator that has no such CostRule.
  double flops = 0;
  /// Read and written.
  int64_t bytes = 0;
  /// What a CPU's kernel holds while it runs, beside its operands and results.
  int64_t cpu_scratch_bytes = 0;
};

/// The work of `call`, which has run. `arguments` is a copy of those that it had.
OperatorWork work_of(const Call& call, ConstArguments arguments);

/// The bytes of the tensors among `arguments`. An expanded tensor counts as its storage.
int64_t bytes_in(ConstArguments arguments);

}  // namespace aliquot
