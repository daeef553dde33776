// The operators of base/scalar_op.h that neither C++ nor NVRTC's built-in library has with PyTorch's meaning.
#pragma once

#include "approximate.cuh"
#include "float8.cuh"
#include "philox.cuh"
#include "types.cuh"

namespace ww {

// Integers wrap.
template <class T>
__device__ __forceinline__ T wrapped(Unsigned<T> bits) {
  if constexpr (sizeof(T) == 2)
    return T(opaque(bits));
  else
    return T(bits);
}

template <class T>
__device__ __forceinline__ T add(T a, T b) {
  if constexpr (is_float<T>)
    return a + b;
  else
    return wrapped<T>(Unsigned<T>(a) + Unsigned<T>(b));
}

template <class T>
__device__ __forceinline__ T sub(T a, T b) {
  return wrapped<T>(Unsigned<T>(a) - Unsigned<T>(b));
}

template <class T>
__device__ __forceinline__ T mul(T a, T b) {
  if constexpr (is_float<T>)
    return a * b;
  else
    return wrapped<T>(Unsigned<T>(a) * Unsigned<T>(b));
}

template <class T>
__device__ __forceinline__ T neg(T a) {
  return sub(T(0), a);
}

template <class T>
__device__ __forceinline__ T abs(T a) {
  if constexpr (is_float<T>)
    return ::fabs(a);
  else
    return a > 0 ? a : neg(a);
}

// A lane that is masked out may divide by zero. The compiler would take that as proof that no lane is, and
// drop the mask.
template <class T>
__device__ __forceinline__ T nonzero(T divisor) {
  return divisor == 0 ? T(1) : divisor;
}

template <class T>
__device__ __forceinline__ T trunc_div(T a, T b) {
  if constexpr (is_float<T>)
    return ::trunc(a / b);
  else
    return T(a / nonzero(b));
}

template <class T>
__device__ __forceinline__ T fmod(T a, T b) {
  if constexpr (is_float<T>)
    return ::fmod(a, b);
  else
    return T(a % nonzero(b));
}

// Has the divisor's sign.
template <class T>
__device__ __forceinline__ T remainder(T a, T b) {
  const T rest = ww::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}

template <class T>
__device__ __forceinline__ T floor_div(T a, T b) {
  const T rest = ww::fmod(a, b);
  const bool overshoots = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    // Flooring a / b would be one too high where the quotient rounds up to an integer.
    const T nearly_whole = (a - rest) / b - (overshoots ? 1 : 0);
    if (nearly_whole == 0) return ::copysign(T(0), a / b);
    const T below = ::floor(nearly_whole);
    return nearly_whole - below > T(0.5) ? below + 1 : below;
  } else {
    return T(a / nonzero(b) - (overshoots ? 1 : 0));
  }
}

// NaN wins.
template <class T>
__device__ __forceinline__ T maximum(T a, T b) {
  if constexpr (same<T, float>) {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  } else if constexpr (same<T, double>) {
    return a != a ? a : b != b ? b : ::fmax(a, b);
  } else {
    return a > b ? a : b;
  }
}

template <class T>
__device__ __forceinline__ T minimum(T a, T b) {
  if constexpr (same<T, float>) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
  } else if constexpr (same<T, double>) {
    return a != a ? a : b != b ? b : ::fmin(a, b);
  } else {
    return a < b ? a : b;
  }
}

template <class T>
__device__ __forceinline__ T bit_not(T a) {
  if constexpr (same<T, bool>)
    return !a;
  else
    return T(~a);
}

// A distance that is negative or past the width shifts everything out.
template <class T>
__device__ __forceinline__ T shift_left(T a, T distance) {
  return Unsigned<T>(distance) < 8 * sizeof(T) ? T(Unsigned<T>(a) << distance) : T(0);
}

template <class T>
__device__ __forceinline__ T shift_right(T a, T distance) {
  return Unsigned<T>(distance) < 8 * sizeof(T) ? T(a >> distance) : T(a < 0 ? -1 : 0);
}

// Ties go to even.
template <class T>
__device__ __forceinline__ T round(T a) {
  return ::rint(a);
}

template <class T>
__device__ __forceinline__ bool signbit(T a) {
  if constexpr (same<T, float>)
    return __float_as_int(a) < 0;
  else if constexpr (same<T, double>)
    return __double_as_longlong(a) < 0;
  else
    return a < 0;
}

__device__ __forceinline__ i32 same_bits(float a) { return __float_as_int(a); }
__device__ __forceinline__ float same_bits(i32 a) { return __int_as_float(a); }
__device__ __forceinline__ i64 same_bits(double a) { return __double_as_longlong(a); }
__device__ __forceinline__ double same_bits(i64 a) { return __longlong_as_double(a); }

template <class T>
__device__ __forceinline__ T pow(T base, T exponent) {
  if constexpr (is_float<T>) {
    return ::pow(base, exponent);
  } else {
    if (exponent < 0) return base == 1 || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
    T power = 1;
    for (u64 bits = exponent; bits != 0; bits >>= 1, base = mul(base, base)) {
      if (bits & 1) power = mul(power, base);
    }
    return power;
  }
}

// One of the four random words that a seed has for each counter. The compiler runs the generator once for all
// four.
__device__ __forceinline__ i64 random_word(i64 seed, i64 counter, i64 which) {
  const auto [word] = philox(seed, counter);
  return which & 2 ? (which & 1 ? word[3] : word[2]) : (which & 1 ? word[1] : word[0]);
}

}  // namespace ww
