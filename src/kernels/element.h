// What the one-pass update does to one element, on a CPU and on a GPU.
#pragma once

#include "kernels/formats.h"

namespace aliquot {

/// Each bit of the result depends on all of `key`'s.
ALIQUOT_INLINE uint32_t scramble(uint32_t key) {
  constexpr uint32_t kGoldenRatio = 0x9e3779b1;
  key = (key ^ key >> 16) * kGoldenRatio;
  key = (key ^ key >> 15) * kGoldenRatio;
  return key ^ key >> 16;
}

/// Advances the moments at `at`, and gives the direction to move against.
template <Rule kRule>
ALIQUOT_INLINE float advance_at(const Update& u, float weight, float gradient,
                                const Moments& moments, int64_t at) {
  float first = 0;
  float second = 0;
  float largest = 0;
  if constexpr (kRule == Rule::kByteAdam) {
    const formats::FirstByte firsts{static_cast<uint8_t*>(moments.first)};
    const formats::SecondByte seconds{static_cast<uint8_t*>(moments.second)};
    first = firsts.load(at);
    second = seconds.load(at);
    const float direction = advance<kRule>(u, weight, gradient, first, second, largest);
    const uint32_t random =
        scramble(u.seed + static_cast<uint32_t>(moments.origin) + static_cast<uint32_t>(at));
    // The second moment needs the finer chances, as it moves the least.
    firsts.store(at, first, (random & 0x7ff) << 10 | 0x200);
    seconds.store(at, second, random >> 11);
    return direction;
  } else {
    constexpr int kMoments = moment_count(kRule);
    constexpr int kStored = kRule == Rule::kLambApply ? 0 : kMoments;
    if constexpr (kMoments > 0) first = static_cast<float*>(moments.first)[at];
    if constexpr (kMoments > 1) second = static_cast<float*>(moments.second)[at];
    if constexpr (kMoments > 2) largest = static_cast<float*>(moments.largest)[at];
    const float direction = advance<kRule>(u, weight, gradient, first, second, largest);
    if constexpr (kStored > 0) static_cast<float*>(moments.first)[at] = first;
    if constexpr (kStored > 1) static_cast<float*>(moments.second)[at] = second;
    if constexpr (kStored > 2) static_cast<float*>(moments.largest)[at] = largest;
    return direction;
  }
}

/// Calls `body` with the views of the weights and the gradients. Half-precision weights must have
/// their `low_bits`.
template <class Body>
ALIQUOT_INLINE auto with_operands(Elements weights, Elements gradients, const Body& body) {
  auto* halves = static_cast<uint16_t*>(weights.stored);
  if (weights.format == Format::kBf16) {
    const formats::WideBf16 view{halves, static_cast<int16_t*>(weights.low_bits)};
    return formats::with_width<Format::kBf16>(gradients, [&](auto of) { return body(view, of); });
  }
  if (weights.format == Format::kF16) {
    const formats::WideF16 view{halves, static_cast<float*>(weights.low_bits)};
    return formats::with_width<Format::kF16>(gradients, [&](auto of) { return body(view, of); });
  }
  return body(formats::F32{static_cast<float*>(weights.stored)},
              formats::F32{static_cast<float*>(gradients.stored)});
}

}  // namespace aliquot
