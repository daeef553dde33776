// Small things that the hand-written skeletons share.
#pragma once

#include "types.cuh"

namespace ww {

__device__ __forceinline__ constexpr int ceil_div(int n, int divisor) {
  return int((u32(n) + divisor - 1) / u32(divisor));
}

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// The same value in all lanes, in a way that ptxas can see. Only such values may steer a wgmma.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

}  // namespace ww
