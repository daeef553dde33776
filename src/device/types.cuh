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

// The value that a tensor of T holds after `x` is assigned to it.
template <class T, class From>
__device__ __forceinline__ Wide<T> cast(From x) {
  if constexpr (same<T, bf16>) {
    return __uint_as_float(narrow_pair<T>(0.0f, float(x)));
  } else if constexpr (same<T, f16>) {
    return widen(narrow<T>(float(x)));
  } else if constexpr (!is_float<From> || is_float<T> || same<T, bool>) {
    return T(x);
  } else if constexpr (same<T, i64> || same<T, u8>) {  // A negative float wraps into uint8.
    return T(same<From, float> ? __float2ll_rz(x) : __double2ll_rz(x));
  } else {
    return T(same<From, float> ? __float2int_rz(x) : __double2int_rz(x));
  }
}

}  // namespace ww
