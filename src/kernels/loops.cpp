// The kernels' loops. This file is compiled once per instruction set, with ALIQUOT_ISA naming it,
// and the compiler vectorises it. Fused multiply-add is off, so all give the same bits.
#include <type_traits>

#include "kernels/element.h"
#include "kernels/kernels.h"

#define ALIQUOT_INLINED __attribute__((always_inline))
#define ALIQUOT_QUOTE_(name) #name
#define ALIQUOT_QUOTE(name) ALIQUOT_QUOTE_(name)

namespace aliquot::ALIQUOT_ISA {
namespace {

constexpr int64_t kLanes = 32;

// The hardware's own prefetching falls behind while the arithmetic runs, so each short run of
// elements asks for one that lies ahead.
constexpr int64_t kRun = 64;
constexpr int64_t kAhead = 512;

template <class Number>
ALIQUOT_INLINE void prefetch(const Number* numbers, int64_t at) {
  constexpr int64_t kLine = 64;
  // It may lie past the end, where a pointer may not.
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(numbers) + (at + kAhead) * sizeof(Number);
  for (int64_t byte = 0; byte < kRun * int64_t{sizeof(Number)}; byte += kLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
}

template <class View>
ALIQUOT_INLINE void prefetch_view(const View& view, int64_t at) {
  prefetch(view.values, at);
  if constexpr (requires { view.low_bits; }) prefetch(view.low_bits, at);
}

template <Rule kRule>
ALIQUOT_INLINE void prefetch_moments(const Moments& moments, int64_t at) {
  using Number = std::conditional_t<kRule == Rule::kByteAdam, uint8_t, float>;
  if constexpr (moment_count(kRule) > 0) prefetch(static_cast<Number*>(moments.first), at);
  if constexpr (moment_count(kRule) > 1) prefetch(static_cast<Number*>(moments.second), at);
  if constexpr (moment_count(kRule) > 2) prefetch(static_cast<Number*>(moments.largest), at);
}

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members would be shared between builds.

/// A sum of squares whose order does not depend on the width of the vectors.
class SquareSum {
 public:
  ALIQUOT_INLINE void add(float* tile, int64_t size) {
    for (int64_t i = size; i % kLanes != 0; ++i) tile[i] = 0;
    for (int64_t base = 0; base < size; base += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const double value = tile[base + lane];
        lanes_[lane] += value * value;
      }
    }
  }

  ALIQUOT_INLINE double total() const {
    double sum = 0;
    for (const double lane : lanes_) sum += lane;
    return sum;
  }

 private:
  double lanes_[kLanes] = {};
};

/// Calls `body` for each of up to kRun elements. Only a whole run is worth vectorising.
template <class Body>
ALIQUOT_INLINE void for_run(int64_t length, const Body& body) {
  if (length == kRun) {
#pragma omp simd
    for (int64_t i = 0; i < kRun; ++i) body(i);
  } else {
#pragma omp simd simdlen(1)
    for (int64_t i = 0; i < length; ++i) body(i);
  }
}

double sum(Elements out, const Term* terms, int count, int64_t size) {
  SquareSum squares;
  alignas(64) float tile[kRun];
  for (int64_t base = 0; base < size; base += kRun) {
    const int64_t length = size - base < kRun ? size - base : kRun;
    for (float& value : tile) value = -0.0F;
    for (int term = 0; term < count; ++term) {
      const float factor = terms[term].factor;
      formats::with_view(terms[term].values, [&](auto view) {
        prefetch_view(view, base);
        for_run(length,
                [&](int64_t i) ALIQUOT_INLINED { tile[i] += view.load(base + i) * factor; });
      });
    }
    formats::with_view(out, [&](auto view) {
      prefetch_view(view, base);
      for_run(length, [&](int64_t i) ALIQUOT_INLINED {
        view.store(base + i, tile[i]);
        tile[i] = view.load(base + i);
      });
    });
    squares.add(tile, length);
  }
  return squares.total();
}

#ifdef __AVX512F__
constexpr bool kFewRegisters = false;
#else
constexpr bool kFewRegisters = true;
#endif

template <Rule kRule, class Weights, class Gradients>
Squares update_range(const Update u, const Weights weights, const Gradients gradients,
                     const Moments moments, const int64_t size) {
  // With few registers, half-precision numbers are converted more quickly in loops of their own.
  constexpr bool kApart = kFewRegisters && !std::is_same_v<Weights, formats::F32>;
  SquareSum weight_squares;
  SquareSum direction_squares;
  alignas(64) float weight_tile[kRun];
  alignas(64) float direction_tile[kRun];
  for (int64_t base = 0; base < size; base += kRun) {
    const int64_t length = size - base < kRun ? size - base : kRun;
    prefetch_view(weights, base);
    prefetch_view(gradients, base);
    prefetch_moments<kRule>(moments, base);
    if constexpr (kApart) {
      for_run(length, [&](int64_t i) ALIQUOT_INLINED {
        weight_tile[i] = weights.load(base + i);
        direction_tile[i] = gradients.load(base + i);
      });
    }
    for_run(length, [&](int64_t i) ALIQUOT_INLINED {
      const int64_t at = base + i;
      const float weight = kApart ? weight_tile[i] : weights.load(at);
      const float gradient = kApart ? direction_tile[i] : gradients.load(at);
      const float direction = advance_at<kRule>(u, weight, gradient, moments, at);
      if constexpr (kRule == Rule::kLambMeasure) {
        weight_tile[i] = weight;
        direction_tile[i] = direction;
      } else if constexpr (kApart) {
        weight_tile[i] = descend(u, weight, direction);
      } else {
        weights.store(at, descend(u, weight, direction));
      }
    });
    if constexpr (kRule == Rule::kLambMeasure) {
      weight_squares.add(weight_tile, length);
      direction_squares.add(direction_tile, length);
    } else if constexpr (kApart) {
      for_run(length, [&](int64_t i) ALIQUOT_INLINED { weights.store(base + i, weight_tile[i]); });
    }
  }
  return {weight_squares.total(), direction_squares.total()};
}

// NOLINTEND(modernize-avoid-c-arrays)

Squares update(const Update& u, Elements weights, Elements gradients, Moments moments,
               int64_t size) {
  return with_operands(weights, gradients, [&](auto weight_view, auto gradient_view) {
    return with_rule(u.rule, [&]<Rule kRule>() {
      return update_range<kRule>(u, weight_view, gradient_view, moments, size);
    });
  });
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{ALIQUOT_QUOTE(ALIQUOT_ISA), sum, update};

}  // namespace aliquot::ALIQUOT_ISA
