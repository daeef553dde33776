#pragma once

namespace ww {

// The block's dynamic shared memory, from a byte offset on. It starts where a swizzle's pattern does.
template <class T>
__device__ __forceinline__ T* shared_memory(int offset) {
  extern __shared__ __align__(1024) unsigned char all_shared_memory[];
  return reinterpret_cast<T*>(all_shared_memory + offset);
}

}  // namespace ww
