// wgmma for TF32, FP8 and int8. Both operands are K-major tiles in shared memory, which lie byte for byte as
// those of 16-bit floats do: one instruction takes 32 bytes of K.
#pragma once

#include "float8_mma.cuh"
#include "wgmma.cuh"

namespace ww {

template <int Columns>
struct WgmmaOfBytes;

// clang-format off
#define WW_FIRST_INTEGER(i) "+r"(d[i])
#define WW_NEXT_INTEGER(i) , "+r"(d[i])

// I0 to I4 are the numbers of the operands that follow the accumulator.
#define WW_START(N, I0, TYPES, I1, I2, SIGNS)                                                           \
  "{ .reg .pred p; setp.ne.b32 p, %" #I0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES              \
  " {" WW_D##N(WW_FIRST_NAME, WW_NEXT_NAME) "}, %" #I1 ", %" #I2 ", p" SIGNS "; }"
#define WW_WGMMA_OF_BYTES(N, I0, I1, I2, I3, I4)                                                        \
  template <>                                                                                           \
  struct WgmmaOfBytes<N> {                                                                              \
    template <class A, class B, class Sum>                                                              \
    __device__ __forceinline__ static void start(Sum* d, u64 a, u64 b, int add) {                       \
      if constexpr (same<A, i8>) {                                                                      \
        asm volatile(WW_START(N, I0, "k32.s32.s8.s8", I1, I2, "")                                       \
                     : WW_D##N(WW_FIRST_INTEGER, WW_NEXT_INTEGER) : "r"(add), "l"(a), "l"(b));          \
      } else if constexpr (same<A, float>) {                                                            \
        asm volatile(WW_START(N, I0, "k8.f32.tf32.tf32", I1, I2, ", 1, 1")                              \
                     : WW_D##N(WW_FIRST_OPERAND, WW_NEXT_OPERAND) : "r"(add), "l"(a), "l"(b));          \
      } else {                                                                                          \
        asm volatile(WW_START(N, I0, "k32.f32.%" #I3 ".%" #I4, I1, I2, ", 1, 1")                        \
                     : WW_D##N(WW_FIRST_OPERAND, WW_NEXT_OPERAND)                                       \
                     : "r"(add), "l"(a), "l"(b), "C"(Float8Name<A>::text), "C"(Float8Name<B>::text));   \
      }                                                                                                 \
    }                                                                                                   \
  };

WW_WGMMA_OF_BYTES(64, 32, 33, 34, 35, 36)
WW_WGMMA_OF_BYTES(96, 48, 49, 50, 51, 52)
WW_WGMMA_OF_BYTES(128, 64, 65, 66, 67, 68)
WW_WGMMA_OF_BYTES(160, 80, 81, 82, 83, 84)
WW_WGMMA_OF_BYTES(192, 96, 97, 98, 99, 100)
WW_WGMMA_OF_BYTES(224, 112, 113, 114, 115, 116)
WW_WGMMA_OF_BYTES(256, 128, 129, 130, 131, 132)
// clang-format on

template <int Count>
__device__ __forceinline__ void pin(int (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

}  // namespace ww
