// Arithmetic on offsets, and the check of an index that comes from a tensor.
#pragma once

#include "types.cuh"

#ifndef __CUDACC_RTC__  // NVRTC declares it, but nvcc, which builds exported kernels, does not.
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, decltype(sizeof 0));
#endif

namespace ww {

// Made on the host: see base/divisor.h.
template <class Int>
struct Divisor {
  Int value;
  Unsigned<Int> multiplier;
  Unsigned<Int> shift;
};

// In all of these, neither operand is negative.
template <class Int>
__device__ __forceinline__ Int quotient(Int n, Int divisor) {
  return Int(Unsigned<Int>(n) / Unsigned<Int>(divisor));
}

template <class Int>
__device__ __forceinline__ Int modulo(Int n, Int divisor) {
  return Int(Unsigned<Int>(n) % Unsigned<Int>(divisor));
}

template <class Int>
__device__ __forceinline__ Int quotient(Int n, const Divisor<Int>& divisor) {
  const Unsigned<Int> bits = n;
  if constexpr (sizeof(Int) == 4)
    return Int((__umulhi(bits, divisor.multiplier) + bits) >> divisor.shift);
  else
    return Int((__umul64hi(bits, divisor.multiplier) + bits) >> divisor.shift);
}

template <class Int>
__device__ __forceinline__ Int modulo(Int n, const Divisor<Int>& divisor) {
  return n - quotient<Int>(n, divisor) * divisor.value;
}

// Stops the kernel if an index that is `used` lies outside [0, extent). If it Wraps, a negative one counts
// from the end.
template <class Int, bool Wraps>
__device__ __forceinline__ Int checked(i64 index, Int extent, bool used) {
  if (Wraps && index < 0) index += extent;
  if (used && u64(index) >= u64(extent)) {
    __assertfail("index out of range", "warpweld", 0, "a compiled kernel", sizeof(char));
  }
  return Int(index);
}

}  // namespace ww
