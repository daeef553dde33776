// What the tile language calls by name, where CUDA has no function that fits.
#pragma once

#include "types.cuh"

namespace ww {

template <class T>
__device__ __forceinline__ T* writable(const T* pointer) {
  return const_cast<T*>(pointer);
}

template <class T>
using BitsOf = Choose<sizeof(T) == 1, u8, Choose<sizeof(T) == 2, u16, Unsigned<T>>>;

// These two are relaxed, for the whole GPU.
template <class T>
__device__ __forceinline__ Wide<T> atomic_load(T* element) {
  return widen(copy_bits<T>(BitsOf<T>(*reinterpret_cast<volatile BitsOf<T>*>(element))));
}

template <class T>
__device__ __forceinline__ void atomic_store(T* element, Wide<T> value) {
  *reinterpret_cast<volatile BitsOf<T>*>(element) = copy_bits<BitsOf<T>>(narrow<T>(value));
}

}  // namespace ww
