// The element types, and conversions between them that round as PyTorch's do.
//
// In all device headers, only a volatile `asm` may have a tied operand such as "+r". NVRTC 13.0 can move any
// other out of a loop and leave behind the copy that fills its register.
#pragma once

namespace ww {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

// Narrow floats are only stored. Arithmetic is in float.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// 8-bit floats have no arithmetic, and keep their bits in a register.
enum class e4m3 : u8 {};
enum class e5m2 : u8 {};
enum class e8m0 : u8 {};

template <class A, class B>
inline constexpr bool same = false;
template <class A>
inline constexpr bool same<A, A> = true;

template <bool Condition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool Condition, class Then, class Else>
using Choose = typename Choice<Condition, Then, Else>::Type;

template <class T>
inline constexpr bool is_narrow = same<T, f16> || same<T, bf16>;
template <class T>
inline constexpr bool is_float = same<T, float> || same<T, double>;
template <class T>
inline constexpr bool is_float8 = same<T, e4m3> || same<T, e5m2> || same<T, e8m0>;
template <class T>
inline constexpr bool is_unsigned = same<T, u8> || same<T, u16> || same<T, u32>;

// What holds a T in a register.
template <class T>
using Wide = Choose<is_narrow<T>, float, T>;

// The unsigned type that arithmetic on a T wraps in.
template <class T>
using Unsigned = Choose<sizeof(T) == 8, u64, u32>;

template <class To, class From>
__device__ __forceinline__ To copy_bits(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Adds a zero that the compiler cannot see, since grids have one axis. It keeps ptxas 13.0 from fusing an
// integer with its user, which goes wrong for sm_90 in three ways:
//
//   min(max(x, 0), 8) == 8   is folded into one instruction with another meaning
//   max(max(a, -b), c)       loses the minus
//   int(short(-x))           does not wrap
template <class T>
__device__ __forceinline__ T opaque(T value) {
  u32 bits;
  asm("add.u32 %0, %1, %2;" : "=r"(bits) : "r"(u32(value)), "r"(blockIdx.y));
  return T(bits);
}

template <class T>
__device__ __forceinline__ T infinity() {
  return T(__int_as_float(0x7f800000));
}

template <class T>
__device__ __forceinline__ T not_a_number() {
  return T(__int_as_float(0x7fc00000));
}

template <class T>
__device__ __forceinline__ Wide<T> widen(T x) {
  if constexpr (same<T, bf16>) {
    return __uint_as_float(u32(x.bits) << 16);
  } else if constexpr (same<T, f16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
  } else {
    return x;
  }
}

// Converting two values is one full-rate instruction; converting one is a slow one.
template <class T>
__device__ __forceinline__ u32 narrow_pair(float low, float high) {
  u32 pair;
  if constexpr (same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ T narrow(Wide<T> x) {
  if constexpr (is_narrow<T>) {
    return {u16(narrow_pair<T>(x, 0.0f))};
  } else {
    return x;
  }
}

// Two e4m3s or e5m2s as two float16s, which hold all their values.
template <class T>
__device__ __forceinline__ u32 float16_pair(u16 codes) {
  if constexpr (same<T, e5m2>) return __byte_perm(codes, 0, 0x1404);
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
  // The fields are placed in a float16's, and a product makes up for the bias, of subnormal numbers too.
  const u32 bytes = __byte_perm(codes, 0, 0x1404), fields = bytes >> 1 & 0x3f803f80;
  const u32 nans = (fields + 0x00800080) & 0x40004000;
  u32 pair = (bytes & 0x80008000) | fields | nans;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair), "r"(0x5c005c00));
#endif
  return pair;
}

template <class T>
__device__ __forceinline__ float from_float8(T x) {
  if constexpr (same<T, e8m0>)
    return u8(x) == 0xff ? not_a_number<float>() : __uint_as_float(::max(u32(x) << 23, 1u << 22));
  else
    return widen(f16{u16(float16_pair<T>(u16(x)))});
}

// The code of the nearest finite e4m3 or e5m2, with ties to even.
template <class T>
__device__ __forceinline__ u32 saturated_float8(float x) {
#if __CUDA_ARCH__ >= 890
  u16 codes;
  if constexpr (same<T, e4m3>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(0.0f), "f"(x));
  else
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(0.0f), "f"(x));
  return codes;
#else
  constexpr int fraction = same<T, e4m3> ? 3 : 2, bias = same<T, e4m3> ? 7 : 15, dropped = 23 - fraction;
  const u32 bits = __float_as_uint(x) & 0x7fffffff;
  const u32 rounded = (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  const u32 code = bits < u32(128 - bias) << 23 ? __float2uint_rn(::fabs(x) * (1 << (bias - 1 + fraction)))
                                                : rounded - ((127 - bias) << fraction);
  return x != x ? 0x7f : ::min(code, same<T, e4m3> ? 0x7eu : 0x7bu) | (__float_as_uint(x) >> 24 & 0x80);
#endif
}

template <class T>
__device__ __forceinline__ T to_float8(float x) {
  if constexpr (same<T, e8m0>) {  // A tie goes up, but 2^-127 is no tie.
    const u32 bits = __float_as_uint(x) & 0x7fffffff;
    return T(::min((bits + (1u << 22) - (bits < 1u << 23)) >> 23, 0xffu));
  } else {  // Infinity's code follows that of the largest e5m2.
    return T(saturated_float8<T>(x) + (same<T, e5m2> && ::fabs(x) >= 61440.0f));
  }
}

// The value that a tensor of T holds after `x` is assigned to it.
template <class T, class From>
__device__ __forceinline__ Wide<T> cast(From x) {
  if constexpr (is_float8<From>) {
    if constexpr (same<T, From>)
      return x;
    else if constexpr (same<T, bf16> || (same<T, f16> && !same<From, e8m0>))  // Nothing is rounded.
      return from_float8(x);
    else
      return cast<T>(from_float8(x));
  } else if constexpr (is_float8<T>) {
    return to_float8<T>(float(x));
  } else if constexpr (same<T, bf16>) {
    return __uint_as_float(narrow_pair<T>(0.0f, float(x)));
  } else if constexpr (same<T, f16>) {
    return widen(narrow<T>(float(x)));
  } else if constexpr (!is_float<From> || is_float<T> || same<T, bool>) {
    return T(x);
  } else if constexpr (same<T, i64> || same<T, u8>) {  // A negative float wraps into uint8.
    return T(same<From, float> ? __float2ll_rz(x) : __double2ll_rz(x));
  } else if constexpr (is_unsigned<T>) {
    return T(same<From, float> ? __float2uint_rz(x) : __double2uint_rz(x));
  } else {
    return T(same<From, float> ? __float2int_rz(x) : __double2int_rz(x));
  }
}

}  // namespace ww
