// What the scalar code of tile kernels needs beyond math.cuh.
#pragma once

#include "types.cuh"

namespace ww {

template <class To, class From>
__device__ __forceinline__ Wide<To> reinterpret(Wide<From> value) {
  return widen(copy_bits<To>(narrow<From>(value)));
}

__device__ __forceinline__ e5m2 saturated_e5m2(float value) {
  return e5m2(u8(saturated_float8<e5m2>(value)));
}

enum class Lane { Numbered, Xor, Down, Up };

// The value that another lane has. The whole warp calls it.
template <Lane Other, class T>
__device__ __forceinline__ T from_lane(T value, int which) {
  using Moved = Choose<(sizeof(T) < 4), int, T>;
  if constexpr (Other == Lane::Numbered) return T(__shfl_sync(~0u, Moved(value), which));
  if constexpr (Other == Lane::Xor) return T(__shfl_xor_sync(~0u, Moved(value), which));
  if constexpr (Other == Lane::Down) return T(__shfl_down_sync(~0u, Moved(value), which));
  if constexpr (Other == Lane::Up) return T(__shfl_up_sync(~0u, Moved(value), which));
}

// The shuffle tells ptxas that all lanes have the same, so that what depends on it stays in uniform
// registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Where an element lies among eight rows of `Width` bytes: see shared_tile.cuh.
template <int ElementBytes, int Width>
__device__ __forceinline__ int swizzled(u32 offset) {
  return offset ^ offset * ElementBytes / 128 % (Width / 16) * (16 / ElementBytes);
}

}  // namespace ww
