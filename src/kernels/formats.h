// Loads and stores of each dtype, without branches, so that loops over them vectorise.
#pragma once

#include <cstdint>

#include "kernels/kernels.h"

namespace aliquot::formats {

ALIQUOT_INLINE uint32_t bits_of(float value) {
  return __builtin_bit_cast(uint32_t, value);
}

ALIQUOT_INLINE float from_bits(uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}

constexpr uint32_t kSign = 0x80000000;
constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kNan = 0x7fc00000;

/// Rounding must not carry a NaN's payload into its sign.
ALIQUOT_INLINE uint32_t bits_for_rounding(float value) {
  return (bits_of(value) & ~kSign) > kInfinity ? kNan : bits_of(value);
}

// fp16 shares fp32's layout once its exponent is moved by 112. Its subnormals are multiples of
// 2^-24, which is also the spacing of the floats from 0.5 up: adding 0.5 rounds to them.
constexpr uint32_t kHalfRebias = 112U << 23;
constexpr uint32_t kHalfSmallestNormal = 113U << 23;
constexpr uint32_t kHalfOverflow = 0x477ff000;  // 65520

ALIQUOT_INLINE float from_half(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const uint32_t subnormal = bits_of(from_bits(bits_of(0.5F) + magnitude) - 0.5F);
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kHalfRebias : kHalfRebias);
  return from_bits((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

ALIQUOT_INLINE uint32_t to_half(float value) {
  const uint32_t magnitude = bits_of(value) & ~kSign;
  const uint32_t subnormal = bits_of(from_bits(magnitude) + 0.5F) - bits_of(0.5F);
  const uint32_t normal = (magnitude - kHalfRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = magnitude < kHalfSmallestNormal ? subnormal : normal;
  const uint32_t beyond = magnitude > kInfinity ? 0x7e00 : 0x7c00;
  return (magnitude >= kHalfOverflow ? beyond : finite) | (bits_of(value) & kSign) >> 16;
}

struct F32 {
  float* values;

  ALIQUOT_INLINE float load(int64_t i) const { return values[i]; }
  ALIQUOT_INLINE void store(int64_t i, float value) const { values[i] = value; }
};

struct Bf16 {
  uint16_t* values;

  ALIQUOT_INLINE float load(int64_t i) const { return from_bits(uint32_t{values[i]} << 16); }
  ALIQUOT_INLINE void store(int64_t i, float value) const {
    const uint32_t bits = bits_for_rounding(value);
    values[i] = static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

/// Ties round away from zero: rounding them to even would need a 17th bit to be undone.
struct WideBf16 {
  uint16_t* values;
  int16_t* low_bits;

  ALIQUOT_INLINE float load(int64_t i) const {
    const uint32_t rounded = uint32_t{values[i]} << 16;
    const uint32_t exact = rounded + static_cast<uint32_t>(int32_t{low_bits[i]});
    // A zero written straight into `values` must not borrow from its sign.
    return from_bits(((rounded ^ exact) & kSign) != 0 ? rounded : exact);
  }
  ALIQUOT_INLINE void store(int64_t i, float value) const {
    const uint32_t bits = bits_for_rounding(value);
    values[i] = static_cast<uint16_t>((bits + 0x8000) >> 16);
    low_bits[i] = static_cast<int16_t>(bits);
  }
};

struct F16 {
  uint16_t* values;

  ALIQUOT_INLINE float load(int64_t i) const { return from_half(values[i]); }
  ALIQUOT_INLINE void store(int64_t i, float value) const {
    values[i] = static_cast<uint16_t>(to_half(value));
  }
};

struct WideF16 {
  uint16_t* values;
  float* low_bits;

  /// A number written straight into `values` takes the place of the exact one.
  ALIQUOT_INLINE float load(int64_t i) const {
    const float exact = low_bits[i];
    const float stored = from_half(values[i]);
    return to_half(exact) == values[i] ? exact : stored;
  }
  ALIQUOT_INLINE void store(int64_t i, float value) const {
    low_bits[i] = value;
    values[i] = static_cast<uint16_t>(to_half(value));
  }
};

// A moment in a byte is a float's exponent and two bits of its fraction, counted from a lowest one.
// Steps are up to a quarter of the value, and a moment moves by far less, so it is rounded up with
// the probability that makes it right on average. `chance` has 21 random bits.
constexpr int kDroppedBits = 21;
constexpr uint32_t kEvenChance = 1U << (kDroppedBits - 1);

/// Zero, and 2^-28 to 12 with either sign.
struct FirstByte {
  static constexpr int32_t kBelowLowest = (127 - 28) * 4 - 1;
  uint8_t* values;

  ALIQUOT_INLINE float load(int64_t i) const {
    const uint32_t code = values[i] & 0x7fU;
    const uint32_t magnitude = code == 0 ? 0 : (code + kBelowLowest) << kDroppedBits;
    return from_bits(magnitude | (values[i] & 0x80U) << 24);
  }
  ALIQUOT_INLINE void store(int64_t i, float value, uint32_t chance) const {
    const uint32_t magnitude = bits_of(value) & ~kSign;
    const auto code = static_cast<int32_t>((magnitude + chance) >> kDroppedBits) - kBelowLowest;
    const int32_t tiny =
        from_bits(magnitude) > static_cast<float>(static_cast<int32_t>(chance)) * 0x1p-49F ? 1 : 0;
    const int32_t kept = magnitude < bits_of(0x1p-28F) ? tiny : (code > 127 ? 127 : code);
    values[i] = static_cast<uint8_t>(kept | static_cast<int32_t>(bits_of(value) >> 24 & 0x80));
  }
};

/// Zero, and 2^-56 to 192. Nothing rounds to zero, as Adam divides by it.
struct SecondByte {
  static constexpr int32_t kBelowLowest = (127 - 56) * 4 - 1;
  uint8_t* values;

  ALIQUOT_INLINE float load(int64_t i) const {
    const uint32_t code = values[i];
    return from_bits(code == 0 ? 0 : (code + kBelowLowest) << kDroppedBits);
  }
  ALIQUOT_INLINE void store(int64_t i, float value, uint32_t chance) const {
    const uint32_t magnitude = bits_of(value) & ~kSign;
    const auto code = static_cast<int32_t>((magnitude + chance) >> kDroppedBits) - kBelowLowest;
    const int32_t lowest = magnitude == 0 ? 0 : 1;
    values[i] = static_cast<uint8_t>(code < lowest ? lowest : (code > 255 ? 255 : code));
  }
};

/// The largest first moment that a byte holds.
constexpr float kLargestByteMoment = 12;

/// Calls `body` with the view of `numbers`, which are in `kFormat`.
template <Format kFormat, class Body>
ALIQUOT_INLINE auto with_width(Elements numbers, const Body& body) {
  auto* halves = static_cast<uint16_t*>(numbers.stored);
  if constexpr (kFormat == Format::kBf16) {
    if (numbers.low_bits == nullptr) return body(Bf16{halves});
    return body(WideBf16{halves, static_cast<int16_t*>(numbers.low_bits)});
  } else if constexpr (kFormat == Format::kF16) {
    if (numbers.low_bits == nullptr) return body(F16{halves});
    return body(WideF16{halves, static_cast<float*>(numbers.low_bits)});
  } else {
    return body(F32{static_cast<float*>(numbers.stored)});
  }
}

template <class Body>
ALIQUOT_INLINE auto with_view(Elements numbers, const Body& body) {
  if (numbers.format == Format::kBf16) return with_width<Format::kBf16>(numbers, body);
  if (numbers.format == Format::kF16) return with_width<Format::kF16>(numbers, body);
  return with_width<Format::kF32>(numbers, body);
}

}  // namespace aliquot::formats
