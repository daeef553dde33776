// Arithmetic on two 16-bit floats in one register. Each result is rounded once, and so has the bits that
// float32 arithmetic and a cast would give.
#pragma once

#include "mma.cuh"
#include "pack.cuh"

namespace ww {

template <class T>
__device__ __forceinline__ u32 twice(float value) {
  return narrow_pair<T>(value, value);
}

// All else is made of this, since sm_80 has no other instruction for bfloat16.
template <class T>
__device__ __forceinline__ u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.%4x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "C"(MatrixElement<T>::name));
  return result;
}

inline constexpr u32 sign_bits = 0x80008000;

template <class T>
__device__ __forceinline__ u32 add_pairs(u32 a, u32 b) {
  return fma_pairs<T>(a, MatrixElement<T>::ones, b);
}

template <class T>
__device__ __forceinline__ u32 sub_pairs(u32 a, u32 b) {
  return fma_pairs<T>(b, MatrixElement<T>::ones | sign_bits, a);
}

template <class T>
__device__ __forceinline__ u32 mul_pairs(u32 a, u32 b) {
  return fma_pairs<T>(a, b, sign_bits);
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> repeated(float value) {
  Pack<T, N> result;
#pragma unroll
  for (u32& word : result.words) word = twice<T>(value);
  return result;
}

template <auto Function, class T, int N>
__device__ __forceinline__ Pack<T, N> by_pairs(Pack<T, N> a, const Pack<T, N>& b) {
#pragma unroll
  for (int k = 0; k < N / 2; ++k) a.words[k] = Function(a.words[k], b.words[k]);
  return a;
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> negated(Pack<T, N> a) {
#pragma unroll
  for (u32& word : a.words) word ^= sign_bits;
  return a;
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> choose_pack(bool holds, Pack<T, N> a, const Pack<T, N>& otherwise) {
#pragma unroll
  for (int k = 0; k < N / 2; ++k) a.words[k] = holds ? a.words[k] : otherwise.words[k];
  return a;
}

// Of both halves, in one instruction.
template <u32 Mask, u32 Flip>
__device__ __forceinline__ u32 mask_and_flip(u32 halves) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
      : "=r"(result)
      : "r"(halves), "n"(Mask * 0x10001), "n"(Flip * 0x10001));
  return result;
}

// Two bit fields, which start at these bits of their words, in the low bytes of a word's halves.
template <int Low, int High>
__device__ __forceinline__ u32 spread_fields(u32 low, u32 high) {
  return __byte_perm(low >> Low % 8, high >> High % 8, Low / 8 | (4 + High / 8) << 8);
}

// Converts such fields without a conversion: a field becomes the mantissa of a power of two whose last place
// is 1, which is then taken away. The least value that a field can hold stands for `Lowest`.
template <class T, int Bits, bool IsSigned, int Lowest>
__device__ __forceinline__ u32 convert_fields(u32 spread) {
  constexpr u32 base = same<T, bf16> ? 0x4300 : 0x6400, sign = IsSigned << (Bits - 1);
  constexpr int base_value = same<T, bf16> ? 128 : 1024;
  if constexpr (1 << Bits <= base_value) {
    return sub_pairs<T>(mask_and_flip<(1 << Bits) - 1, base | sign>(spread), twice<T>(base_value - Lowest));
  } else {  // The eighth bit lands in the exponent, and turns 128 into 256.
    const u32 centred =
        sub_pairs<T>(mask_and_flip<0x7f, base>(spread), mask_and_flip<0x80, base | (sign ^ 0x80)>(spread));
    return Lowest == -128 ? centred : add_pairs<T>(centred, twice<T>(Lowest + 128));
  }
}

// The product of two such fields and a scale, in one instruction of arithmetic. A byte by itself is a
// bfloat16 that counts in units of 2^-133, so the scale is raised by as much. That is exact if
// `is_small_scale`, and so is `Lowest` times the scale, since `Lowest` must be 0 or a power of two. Only the
// sum is rounded.
//
// Each field lies within a byte. One of them ends below its byte's top bit, unless both are of the same word
// and have the same place in their bytes.
template <int Low, int High, int Bits, bool IsSigned, int Lowest>
__device__ __forceinline__ u32 scale_fields(u32 low, u32 high, u32 scale) {
  constexpr int low_place = Low % 8, high_place = High % 8;
  constexpr u32 mask = ((1 << Bits) - 1) * 0x101, sign = (IsSigned << (Bits - 1)) * 0x101;
  const u32 lows = mask_and_flip<mask << low_place, sign << low_place>(low),
            highs = mask_and_flip<mask << high_place, sign << high_place>(high);

  // A selector from 8 on repeats the top bit of a byte, which here makes a zero.
  constexpr bool is_one_word = low_place + Bits == 8 && high_place + Bits == 8;
  constexpr u32 zero = is_one_word ? 4 : low_place + Bits < 8 ? 8 : 12;
  constexpr u32 selectors = Low / 8 | (High / 8 + (is_one_word ? 0 : 4)) << 8 | zero * 0x1010;
  u32 counts;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(counts) : "r"(lows), "r"(is_one_word ? 0 : highs), "n"(selectors));

  const u32 raised = mul_pairs<bf16>(mul_pairs<bf16>(scale, twice<bf16>(0x1p127f)),
                                     narrow_pair<bf16>(64.0f / (1 << low_place), 64.0f / (1 << high_place)));
  return fma_pairs<bf16>(counts, raised, mul_pairs<bf16>(scale, twice<bf16>(Lowest)));
}

// Of a pair with equal halves: whether its magnitude is below 2^-5.
__device__ __forceinline__ bool is_small_scale(u32 scale) { return (scale & 0x7fff) < 0x3d00; }

// Converts two 8-bit floats that `spread_fields` has placed.
template <class T, class From>
__device__ __forceinline__ u32 convert_float8s(u32 spread) {
  const u32 pair = float16_pair<From>(u16(__byte_perm(spread, 0, 0x20)));
  if constexpr (same<T, f16>) return pair;
  return narrow_pair<T>(MatrixElement<f16>::unpack(pair, 0), MatrixElement<f16>::unpack(pair, 1));
}

}  // namespace ww
