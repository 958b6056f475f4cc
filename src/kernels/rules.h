// The optimizers' arithmetic, written once. `T` is a float inside the one-pass kernels of the CPU
// and of CUDA, and a tensor on devices that have no kernel.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define ALIQUOT_INLINE __host__ __device__ __forceinline__
#else
// Code that is compiled once per instruction set must leave no function for the linker to share.
#define ALIQUOT_INLINE inline __attribute__((always_inline))
#endif

namespace aliquot {

enum class Rule : uint8_t {
  kSgd,
  kMomentum,
  kAdam,
  /// Adam with each moment kept in a byte.
  kByteAdam,
  kAmsgrad,
  /// LAMB needs each tensor's norms between its two halves.
  kLambMeasure,
  kLambApply,
};

/// One step of one rule for one parameter.
struct Update {
  Rule rule = Rule::kSgd;
  /// Turns a stored gradient into the true one: unscales, averages and clips.
  float gradient_factor = 1;
  float rate = 0;
  /// Weight decay that is added to the gradient, or for LAMB to the direction.
  float decay = 0;
  /// Decoupled weight decay, as a factor on the weight.
  float shrink = 1;

  /// kMomentum: buffer = momentum * buffer + intake * gradient, and the step is along
  /// of_gradient * gradient + of_buffer * buffer.
  float momentum = 0;
  float intake = 1;
  float of_gradient = 0;
  float of_buffer = 1;

  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float epsilon = 0;
  /// 1 / (1 - beta1^t) and 1 / sqrt(1 - beta2^t).
  float correction1 = 1;
  float correction2 = 1;
  /// kByteAdam rounds at random: this differs between parameters, and between steps.
  uint32_t seed = 0;
};

constexpr int moment_count(Rule rule) {
  if (rule == Rule::kSgd) return 0;
  if (rule == Rule::kMomentum) return 1;
  return rule == Rule::kAmsgrad ? 3 : 2;
}

ALIQUOT_INLINE float sqrt(float value) {
#ifdef __CUDA_ARCH__
  return __fsqrt_rn(value);
#else
  return __builtin_sqrtf(value);
#endif
}

ALIQUOT_INLINE float maximum(float a, float b) {
  return a > b ? a : b;
}

/// Advances the moments that the rule has, and returns the direction to move against.
template <Rule kRule, class T>
ALIQUOT_INLINE T advance(const Update& u, const T& weight, T gradient, T& first, T& second,
                         T& largest) {
  constexpr bool kLamb = kRule == Rule::kLambMeasure || kRule == Rule::kLambApply;
  gradient = gradient * u.gradient_factor;
  if constexpr (!kLamb) gradient = gradient + weight * u.decay;
  if constexpr (kRule == Rule::kSgd) {
    return gradient;
  } else if constexpr (kRule == Rule::kMomentum) {
    first = first * u.momentum + gradient * u.intake;
    return gradient * u.of_gradient + first * u.of_buffer;
  } else {
    if constexpr (kRule != Rule::kLambApply) {
      first = first + (gradient - first) * u.one_minus_beta1;
      second = second * u.beta2 + gradient * u.one_minus_beta2 * gradient;
    }
    if constexpr (kRule == Rule::kAmsgrad) largest = maximum(largest, second);
    const T spread = sqrt(kRule == Rule::kAmsgrad ? largest : second) * u.correction2 + u.epsilon;
    T direction = first * u.correction1 / spread;
    if constexpr (kLamb) direction = direction + weight * u.decay;
    return direction;
  }
}

template <class T>
ALIQUOT_INLINE T descend(const Update& u, const T& weight, const T& direction) {
  return weight * u.shrink - direction * u.rate;
}

/// Calls `body.template operator()<rule>()`.
template <class Body>
ALIQUOT_INLINE auto with_rule(Rule rule, const Body& body) {
  switch (rule) {
    case Rule::kSgd:
      return body.template operator()<Rule::kSgd>();
    case Rule::kMomentum:
      return body.template operator()<Rule::kMomentum>();
    case Rule::kAdam:
      return body.template operator()<Rule::kAdam>();
    case Rule::kByteAdam:
      return body.template operator()<Rule::kByteAdam>();
    case Rule::kAmsgrad:
      return body.template operator()<Rule::kAmsgrad>();
    case Rule::kLambMeasure:
      return body.template operator()<Rule::kLambMeasure>();
    default:
      return body.template operator()<Rule::kLambApply>();
  }
}

}  // namespace aliquot
