// FP8 on the tensor cores of one warp. It needs Device::has_float8_mma.
#pragma once

#include "types.cuh"

namespace ww {

template <class T>
struct Float8Name {
  static constexpr char text[] = "e4m3";
};
template <>
struct Float8Name<e5m2> {
  static constexpr char text[] = "e5m2";
};

// d (16 x 8) += a (16 x 32) * b (32 x 8). The registers hold their bytes as they do for int8: see mma.cuh.
template <class A, class B>
__device__ __forceinline__ void float8_mma(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.%14.%15.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%10, %11, %12, %13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(d[0]), "f"(d[1]), "f"(d[2]),
        "f"(d[3]), "C"(Float8Name<A>::text), "C"(Float8Name<B>::text));
}

}  // namespace ww
