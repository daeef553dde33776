// Functions that are within a few float32 ulps, for results that are rounded to 16 bits.
#pragma once

namespace ww {

inline constexpr float log2_e = 1.44269504f;

// These two flush subnormal numbers to zero.
__device__ __forceinline__ float flushed_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

__device__ __forceinline__ float flushed_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

__device__ __forceinline__ float fast_div(float a, float b) {
  asm("div.full.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

// Squaring reaches the subnormal numbers, which bfloat16 has too, in fewer instructions than a range check.
__device__ __forceinline__ float fast_exp(float x) {
  const float root = flushed_exp2(x * (log2_e / 2));
  return root * root;
}

__device__ __forceinline__ float fast_one_over_one_plus_exp(float x) {
  // Scaled so that the reciprocal is never subnormal.
  return 0.25f * flushed_reciprocal(fmaf(flushed_exp2(x * log2_e), 0.25f, 0.25f));
}

// erfc(|x|) is from Abramowitz and Stegun, 7.1.26: its error is below 1.5e-7.
__device__ __forceinline__ float fast_one_plus_erf(float x) {
  const float t = flushed_reciprocal(fmaf(fabsf(x), 0.3275911f, 1.0f));
  float series = fmaf(t, 1.061405429f, -1.453152027f);
  series = fmaf(t, fmaf(t, fmaf(t, series, 1.421413741f), -0.284496736f), 0.254829592f);
  const float tail = t * series * flushed_exp2(x * x * -log2_e);
  return x < 0 ? tail : 2.0f - tail;
}

__device__ __forceinline__ float fast_one_plus_tanh(float x) {
  return flushed_reciprocal(fmaf(flushed_exp2(x * (-2 * log2_e)), 0.5f, 0.5f));
}

}  // namespace ww
