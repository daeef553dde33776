// The formats and rounding of floats, for the instructions that compute with them.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "emulator/decoder.h"

namespace warpweld::emulator {

// Arithmetic on float32 gives only one NaN.
inline float canonical(float x) { return std::isnan(x) ? std::bit_cast<float>(0x7fffffffU) : x; }
inline double canonical(double x) { return x; }

template <class T>
T flush_subnormal(T x) {
  return std::abs(x) < std::numeric_limits<T>::min() ? std::copysign(T{0}, x) : x;
}

inline float from_bf16(u32 bits) { return std::bit_cast<float>(bits << 16); }

inline float from_f16(u32 bits) {
  const u32 magnitude = (bits & 0x7fff) << 13;
  const u32 normal = magnitude + (magnitude >= 0x0f800000 ? 224U << 23 : 112U << 23);
  const u32 subnormal = std::bit_cast<u32>(static_cast<float>(static_cast<i32>(bits & 0x3ff)) * 0x1p-24F);
  return canonical(std::bit_cast<float>((magnitude < 1U << 23 ? subnormal : normal) | (bits & 0x8000) << 16));
}

// These two round to nearest, ties to even.
inline u32 to_bf16(float x) {
  const u32 bits = std::bit_cast<u32>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_f16(float x) {
  const u32 bits = std::bit_cast<u32>(std::abs(x));
  const u32 normal = (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last bit of 0.5 in float32 is worth the smallest float16.
  const u32 subnormal = std::bit_cast<u32>(std::abs(x) + 0.5F) - std::bit_cast<u32>(0.5F);
  const u32 magnitude = bits < 113U << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return std::isnan(x) ? 0x7fff : magnitude | (std::bit_cast<u32>(x) >> 16 & 0x8000);
}

// An 8-bit float. A magnitude above `largest` is a NaN, or in e5m2 the first of them an infinity.
struct Float8 {
  int fraction_bits, bias;
  u32 largest;
  bool has_infinity;

  float decode(u32 code) const {
    const u32 magnitude = code & 0x7f, one = 1U << fraction_bits;
    const int exponent = static_cast<int>(magnitude / one);
    float value = std::ldexp(static_cast<float>(magnitude % one + (exponent > 0 ? one : 0)),
                             std::max(exponent, 1) - bias - fraction_bits);
    if (magnitude > largest) value = has_infinity && magnitude == largest + 1 ? INFINITY : NAN;
    return (code & 0x80) != 0 ? -value : value;
  }

  // To nearest, ties to even, and saturating.
  u32 encode(float x) const {
    if (std::isnan(x)) return 0x7f;
    const float magnitude = std::min(std::abs(x), decode(largest));
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    const auto steps = static_cast<u32>(std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent)));
    return (std::signbit(x) ? 0x80 : 0) + (static_cast<u32>(exponent + bias - 1) << fraction_bits) + steps;
  }
};

inline constexpr Float8 float8_formats[] = {{3, 7, 0x7e, false}, {2, 15, 0x7b, true}};  // e4m3 and e5m2.

// Rounds `nearest + error` towards the neighbour whose last bit is 1, so that a later rounding to 16 bits
// is as if it were the only one.
float round_to_odd(long double nearest, double error = 0);

enum class Rounding : u8 { Nearest, TowardsZero, Down, Up };

Rounding take_rounding(Decoder& decoder);

// The rest emit instructions. 16-bit floats are computed in float32.
Slot apply_rounded(Decoder& decoder, Rounding rounding, Operation operation,
                   std::initializer_list<Slot> sources);

// One element of an operand as float32 or float64, flushed to zero on request if it is subnormal.
Slot float_source(Decoder& decoder, std::size_t index, Type type, bool flushes, int element = 0);

Slot flush(Decoder& decoder, Slot value, Type type);
Slot saturate(Decoder& decoder, Slot value, Type type);  // To the range from 0 to 1.
Slot rectify(Decoder& decoder, Slot value);
Slot narrow_to_half(Decoder& decoder, Slot value, Type type, Rounding rounding = Rounding::Nearest);
Slot pack_halves(Decoder& decoder, Slot low, Slot high);

}  // namespace warpweld::emulator
