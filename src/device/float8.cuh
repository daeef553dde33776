// The operators of base/scalar_op.h on the codes of 8-bit floats.
#pragma once

#include "types.cuh"

namespace ww {

__device__ __forceinline__ u8 same_bits(e4m3 x) { return u8(x); }
__device__ __forceinline__ u8 same_bits(e5m2 x) { return u8(x); }
__device__ __forceinline__ u8 same_bits(e8m0 x) { return u8(x); }
__device__ __forceinline__ e4m3 bits_as_e4m3(u8 code) { return e4m3(code); }
__device__ __forceinline__ e5m2 bits_as_e5m2(u8 code) { return e5m2(code); }
__device__ __forceinline__ e8m0 bits_as_e8m0(u8 code) { return e8m0(code); }

// For these, a code is a float that holds the byte's value.
__device__ __forceinline__ float to_e4m3(float x) { return u8(to_float8<e4m3>(x)); }
__device__ __forceinline__ float to_e5m2(float x) { return u8(to_float8<e5m2>(x)); }
__device__ __forceinline__ float from_e4m3(float code) { return from_float8(e4m3(u8(u32(code)))); }
__device__ __forceinline__ float from_e5m2(float code) { return from_float8(e5m2(u8(u32(code)))); }

}  // namespace ww
