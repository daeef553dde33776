// Atomic updates of global or shared memory. Each returns what was there.
#pragma once

#include "math.cuh"

namespace ww {

// For what no one instruction does.
template <class T, class Change>
__device__ __forceinline__ Wide<T> atomic_update(T* element, Change change) {
  using Bits = Choose<sizeof(T) == 2, u16, Unsigned<T>>;
  Bits* const word = reinterpret_cast<Bits*>(element);
  for (Bits seen = *static_cast<volatile Bits*>(word);;) {
    const Wide<T> old = widen(copy_bits<T>(seen));
    const Bits expected = seen, wanted = copy_bits<Bits>(narrow<T>(change(old)));
    if (wanted == expected) return old;
    if constexpr (sizeof(T) == 2) {
      asm volatile("atom.cas.b16 %0, [%1], %2, %3;"
                   : "=h"(seen)
                   : "l"(word), "h"(expected), "h"(wanted)
                   : "memory");
    } else {
      seen = atomicCAS(word, expected, wanted);
    }
    if (seen == expected) return old;
  }
}

template <class T>
__device__ __forceinline__ Wide<T> atomic_add(T* element, Wide<T> value) {
  if constexpr (same<T, f16>) {
    f16 old;
    asm volatile("atom.add.noftz.f16 %0, [%1], %2;"
                 : "=h"(old.bits)
                 : "l"(element), "h"(narrow<T>(value).bits)
                 : "memory");
    return widen(old);
  } else if constexpr (sizeof(T) == 2) {
    return atomic_update(element, [&](Wide<T> old) { return add(old, value); });
  } else if constexpr (same<T, i64>) {
    return atomicAdd(reinterpret_cast<u64*>(element), u64(value));
  } else {
    return atomicAdd(element, value);
  }
}

template <class T>
__device__ __forceinline__ Wide<T> atomic_max(T* element, Wide<T> value) {
  if constexpr (same<T, int> || same<T, u32> || same<T, i64>)
    return atomicMax(element, value);
  else
    return atomic_update(element, [&](Wide<T> old) { return maximum(old, value); });
}

template <class T>
__device__ __forceinline__ Wide<T> atomic_min(T* element, Wide<T> value) {
  if constexpr (same<T, int> || same<T, u32> || same<T, i64>)
    return atomicMin(element, value);
  else
    return atomic_update(element, [&](Wide<T> old) { return minimum(old, value); });
}

}  // namespace ww
