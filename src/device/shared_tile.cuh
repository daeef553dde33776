// How the tensor cores and tensor copies want 16-bit tiles laid out in shared memory.
#pragma once

#include "async_copy.cuh"

namespace ww {

// A tile is a series of panels, each of which holds `Width` bytes of every row. Within a panel, the 16-byte
// chunks of a row are swizzled so that eight rows of one column fall in different banks. The pattern follows
// the address, so a tile starts on a multiple of 8 * Width bytes.
template <int Rows, int Width = 128>
struct SharedTile {
  static_assert(Rows % 8 == 0 && (Width == 32 || Width == 64 || Width == 128));
  static constexpr int panel_columns = Width / 2;
  static constexpr int panel_bytes = Rows * Width;

  SharedAddress start;

  __device__ static constexpr int panels(int columns) {
    return (columns + panel_columns - 1) / panel_columns;
  }
  __device__ static constexpr int bytes(int columns) { return panels(columns) * panel_bytes; }

  // Where an element would be without the swizzle: what the tensor cores take.
  __device__ static constexpr u32 plain_offset(u32 row, u32 column) {
    return column / panel_columns * panel_bytes + row * Width + column % panel_columns * 2;
  }

  __device__ __forceinline__ SharedAddress panel(int index) const { return start + index * panel_bytes; }

  __device__ __forceinline__ SharedAddress at(u32 row, u32 column) const {
    const u32 swizzle = row * Width / 128 % (Width / 16) * 16;
    return start +
           (column / panel_columns * panel_bytes + row * Width + (column % panel_columns * 2 ^ swizzle));
  }
};

__device__ __forceinline__ void store_shared(SharedAddress target, u32 x, u32 y, u32 z, u32 w) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target.bits), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

__device__ __forceinline__ void store_shared(SharedAddress target, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(target.bits), "r"(word) : "memory");
}

__device__ __forceinline__ u32 load_shared(SharedAddress source) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(source.bits) : "memory");
  return word;
}

__device__ __forceinline__ void load_shared(u32* four_words, SharedAddress source) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(four_words[0]), "=r"(four_words[1]), "=r"(four_words[2]), "=r"(four_words[3])
               : "r"(source.bits)
               : "memory");
}

__device__ __forceinline__ void store_shared(SharedAddress target, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(target.bits), "f"(x), "f"(y) : "memory");
}

__device__ __forceinline__ void load_shared(float (&pair)[2], SharedAddress source) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair[0]), "=f"(pair[1])
               : "r"(source.bits)
               : "memory");
}

}  // namespace ww
