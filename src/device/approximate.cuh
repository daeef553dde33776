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

// erfc(x) over exp(-x * x), for x = scale * y and y >= 0. From Abramowitz and Stegun, 7.1.26, by which erfc
// errs by less than 1.5e-7.
__device__ __forceinline__ float scaled_erfc(float y, float scale) {
  const float t = flushed_reciprocal(fmaf(y, 0.3275911f * scale, 1.0f));
  const float series = fmaf(t, 1.061405429f, -1.453152027f);
  return t * fmaf(t, fmaf(t, fmaf(t, series, 1.421413741f), -0.284496736f), 0.254829592f);
}

__device__ __forceinline__ float fast_one_plus_erf(float x) {
  const float tail = scaled_erfc(fabsf(x), 1) * flushed_exp2(x * x * -log2_e);
  return x < 0 ? tail : 2.0f - tail;
}

// Only for bfloat16: the normal distribution's tail is 2 to a rational power, right to about 1e-4. A
// polynomial would be as short, but an unbroken run of multiply-adds keeps wgmma from issuing.
__device__ __forceinline__ float fast_gelu(float x) {
  const float t = fabsf(x), line = fmaf(t, -0.736701965f, 0.183960631f);
  const float tail = flushed_exp2(fmaf(t, fmaf(flushed_reciprocal(t + 4.74f), -6.33265257f, line), -1.0f));
  return x * (x < 0 ? tail : 1 - tail);
}

// The tail and the density share their exponential.
__device__ __forceinline__ float fast_gelu_slope(float x) {
  constexpr float root_half = 0.707106781f, root_2_over_pi = 0.797884561f;
  const float half_bell = flushed_exp2(fmaf(x * x, -log2_e / 2, -1.0f));
  const float left = fmaf(fabsf(x), -root_2_over_pi, scaled_erfc(fabsf(x), root_half)) * half_bell;
  return x < 0 ? left : 1 - left;
}

__device__ __forceinline__ float fast_one_plus_tanh(float x) {
  return flushed_reciprocal(fmaf(flushed_exp2(x * (-2 * log2_e)), 0.5f, 0.5f));
}

}  // namespace ww
