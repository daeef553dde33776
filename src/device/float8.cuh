// 8-bit floats, for which the compiler has no dtype: a code is a float that holds the byte's value.
#pragma once

#include "types.cuh"

namespace ww {

// Of the magnitude, rounded to nearest even. It goes on counting past the format's largest number.
template <int Mantissa, int Bias>
__device__ __forceinline__ u32 float8_code(float x) {
  constexpr int dropped = 23 - Mantissa;
  const u32 bits = __float_as_uint(x) & 0x7fffffff;
  if (bits < u32(128 - Bias) << 23) return __float2uint_rn(::fabs(x) * float(1 << (Bias - 1 + Mantissa)));
  return ((bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - ((127 - Bias) << Mantissa);
}

__device__ __forceinline__ float signed_code(u32 code, float x) {
  return float(code | (__float_as_uint(x) >> 24 & 0x80));
}

// The format has no infinity, so it saturates at 448.
__device__ __forceinline__ float to_e4m3(float x) {
  return signed_code(x != x ? 0x7f : ::min(float8_code<3, 7>(x), 0x7eu), x);
}

__device__ __forceinline__ float to_e5m2(float x) {
  return signed_code(x != x ? 0x7f : ::min(float8_code<2, 15>(x), 0x7cu), x);
}

// Its fields are placed in a float32's, and a product makes up for the bias: subnormal numbers come out right
// too.
__device__ __forceinline__ float from_e4m3(float code) {
  const u32 magnitude = u32(code) & 0x7f, sign = (u32(code) & 0x80) << 24;
  return __uint_as_float(magnitude == 0x7f ? 0x7fffffff : sign | magnitude << 20) * 0x1p120f;
}

__device__ __forceinline__ float from_e5m2(float code) { return widen(f16{u16(u32(code) << 8)}); }

}  // namespace ww
