// How a scatter combines a value with the element that it lands on.
#pragma once

#include "math.cuh"

namespace ww {

// Zeros are skipped: those of a padding index would all queue for one row.
template <class T>
__device__ __forceinline__ void scatter_sum(T* element, T value) {
  if (value == 0) return;
  if constexpr (same<T, i64>)
    atomicAdd(reinterpret_cast<u64*>(element), u64(value));
  else
    atomicAdd(element, value);
}

// To four neighbours on a 16-byte boundary.
__device__ __forceinline__ void scatter_sum(float* elements, const float (&values)[4]) {
  if (values[0] == 0 && values[1] == 0 && values[2] == 0 && values[3] == 0) return;
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(elements)),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

template <class T>
__device__ __forceinline__ void scatter_max(T* element, T value) {
  atomicMax(element, value);
}

// There is no such instruction, so it tries again for as long as another thread comes in between.
template <class T>
__device__ __forceinline__ void scatter_product(T* element, T value) {
  using Bits = Unsigned<T>;
  for (Bits expected = copy_bits<Bits>(T(1));;) {
    const Bits product = copy_bits<Bits>(T(mul(copy_bits<T>(expected), value)));
    const Bits found = atomicCAS(reinterpret_cast<Bits*>(element), expected, product);
    if (found == expected) return;
    expected = found;
  }
}

}  // namespace ww
