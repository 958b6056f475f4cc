// Arithmetic on raw ranges of CPU memory. A kernel runs on the calling thread and knows nothing of
// ranks. Every instruction set gives the same bits.
#pragma once

#include <string>
#include <vector>

#include "base/sizes.h"
#include "kernels/rules.h"

namespace aliquot {

/// Elements in `format`. With `low_bits` they are exact fp32 values whose rounding is in `stored`:
/// for bf16 `low_bits` holds the 16 bits that rounding dropped, and for fp16 the fp32 values.
struct Elements {
  Format format = Format::kF32;
  void* stored = nullptr;
  void* low_bits = nullptr;
};

struct Term {
  Elements values;
  float factor = 1;
};

/// Floats, or for Rule::kByteAdam bytes.
struct Moments {
  void* first = nullptr;
  void* second = nullptr;
  void* largest = nullptr;
  /// Where they begin in their parameter, so that random rounding does not depend on the layout.
  int64_t origin = 0;
};

/// Sums of squares, which only Rule::kLambMeasure takes.
struct Squares {
  double weight = 0;
  double direction = 0;
};

struct Kernels {
  const char* name;

  /// Sets `out` to the sum of the terms, taken in order and in fp32, and returns the sum of the
  /// squares of what was stored. `out` may be one of the terms. No terms give -0.
  double (*sum)(Elements out, const Term* terms, int count, int64_t size);

  /// One pass of an optimizer. Half-precision weights must have their `low_bits`.
  Squares (*update)(const Update& update, Elements weights, Elements gradients, Moments moments,
                    int64_t size);
};

/// The kernels that this CPU can run, fastest first.
const std::vector<const Kernels*>& supported_kernels();

/// The fastest kernels, or those that ALIQUOT_KERNELS names. Null if it names "aten": ATen's
/// operators then do the arithmetic, as they do on accelerators.
const Kernels* chosen_kernels();

}  // namespace aliquot
