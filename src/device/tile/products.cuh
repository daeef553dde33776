// wgmma on the parts of a tile kernel's fragments and shared buffers.
#pragma once

#include "wgmma.cuh"

namespace ww {

// `chunks` of 16 bytes lead from the buffer's start to the operand's, as if there were no swizzle.
template <int Rows, int Width>
__device__ __forceinline__ u64 descriptor(SharedAddress buffer, u32 chunks) {
  return MatrixDescriptor(SharedTile<Rows, Width>{buffer}).after_chunks(chunks).bits();
}

// One step of 16 for 64 rows. `a` is a descriptor, or points to four registers.
template <class T, int Columns, bool AIsMN, bool BIsMN, class A>
__device__ __forceinline__ void start_product(float* d, A a, u64 b, bool add) {
  if constexpr (same<A, u64>)
    WgmmaShape<Columns>::template start<T, AIsMN, BIsMN>(d, a, b, add);
  else
    WgmmaShape<Columns>::template start<T, BIsMN>(d, a, b, add);
}

// Ends the life of an accumulator's values, before a product that overwrites them.
template <int Count>
__device__ __forceinline__ void forget(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "=f"(sums[i]));
}

// ptxas 13.0 can overwrite a left operand that is the same in every iteration of a loop. Adding a zero that
// it cannot see through gives each iteration registers of its own.
template <int Count>
__device__ __forceinline__ void renew(u32 (&operand)[Count]) {
  const u32 zero = __shfl_sync(~0u, threadIdx.x % 32, 0);
#pragma unroll
  for (int i = 0; i < Count; ++i) operand[i] += zero;
}

}  // namespace ww
