// The tensor cores of one warp, on sm_80 and newer, and the register layouts that wgmma shares with them.
//
// A warp holds 16 rows. Of an accumulator, a thread's d[i] lies in row lane / 4 + fragment_row(i) and column
// 2 * (lane % 4) + fragment_column(i). Of a left operand, a[j] holds the pair that is d[2j] and d[2j + 1]. So
// a result is the next product's operand without leaving its thread.
#pragma once

#include "async_copy.cuh"

namespace ww {

__device__ constexpr int fragment_row(int i) { return i / 2 % 2 * 8; }
__device__ constexpr int fragment_column(int i) { return i / 4 * 8 + i % 2; }

// What the tensor cores need to know of an element type.
template <class T>
struct MatrixElement;

template <>
struct MatrixElement<f16> {
  static constexpr char name[] = "f16";
  static constexpr u32 ones = 0x3c003c00;

  __device__ __forceinline__ static float unpack(u32 pair, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * half)));
    return value;
  }
};

template <>
struct MatrixElement<bf16> {
  static constexpr char name[] = "bf16";
  static constexpr u32 ones = 0x3f803f80;

  __device__ __forceinline__ static float unpack(u32 pair, int half) {
    return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
  }
};

// Rounds an accumulator to a left operand: four registers for each 16 columns.
template <class T, int Count>
__device__ __forceinline__ void to_operand(u32 (&a)[Count / 2], const float (&d)[Count]) {
#pragma unroll
  for (int j = 0; j < Count / 2; ++j) a[j] = narrow_pair<T>(d[2 * j], d[2 * j + 1]);
}

// The same, with zeros for negative numbers.
template <class T, int Count>
__device__ __forceinline__ void to_rectified_operand(u32 (&a)[Count / 2], const float (&d)[Count]) {
#pragma unroll
  for (int j = 0; j < Count / 2; ++j)
    asm("cvt.rn.relu.%3x2.f32 %0, %1, %2;"
        : "=r"(a[j])
        : "f"(d[2 * j + 1]), "f"(d[2 * j]), "C"(MatrixElement<T>::name));
}

// These move four 8 x 8 matrices of 16-bit elements. Lanes 8j to 8j + 7 give the addresses of matrix j's
// rows, and m[j] is the pair at row lane / 4 and column 2 * (lane % 4) of it, or of its transpose.
__device__ __forceinline__ void load_matrices(u32* m, SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row.bits)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(u32* m, SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row.bits)
               : "memory");
}

// Transposes one such matrix in registers.
__device__ __forceinline__ u32 transpose_matrix(u32 pair) {
  u32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}

// On sm_90 and newer.
__device__ __forceinline__ void store_matrices(SharedAddress row, const u32* m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row.bits), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// d (16 x 8, four registers) += a (16 x 16, four) * b (16 x 8, two). b[j] holds column lane / 4 of rows
// 8j + 2 * (lane % 4) and the next.
template <class T>
__device__ __forceinline__ void mma(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.%14.%14.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%10, %11, %12, %13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(d[0]), "f"(d[1]), "f"(d[2]),
        "f"(d[3]), "C"(MatrixElement<T>::name));
}

// The same for rows of 32 bytes that hold other elements. A float is taken as TF32: its last 13 bits are
// ignored.
template <class T>
  requires same<T, float>
__device__ __forceinline__ void mma(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%10, %11, %12, %13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(d[0]), "f"(d[1]), "f"(d[2]),
        "f"(d[3]));
}

template <class T>
  requires same<T, i8>
__device__ __forceinline__ void mma(int* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%10, %11, %12, %13};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(d[0]), "r"(d[1]), "r"(d[2]),
        "r"(d[3]));
}

}  // namespace ww
