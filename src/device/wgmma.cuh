// The tensor cores of a warpgroup: four warps, the first a multiple of four. They need Device::has_wgmma.
//
//   wgmma_fence(d); wgmma<f16, Major::K>(d, a, b, false); ...; wgmma_commit(); wgmma_wait<0>(d);
//
// Warp w holds rows 16w to 16w + 15 in the layouts of mma.cuh. From the fence to the wait, nothing else may
// touch d or write a, and no wgmma may sit under a branch that could diverge: ptxas would then serialise all
// the products of the kernel, and say so only in a line that starts with C75.
#pragma once

#include "shared_tile.cuh"
#include "wgmma_shapes.cuh"

namespace ww {

// Which index of an operand is contiguous in its tile: the one that is summed over, or the other.
enum class Major { K, MN };

// A SharedTile as an operand, from one of its elements on.
template <int Rows, int Width = 128>
class MatrixDescriptor {
  using Tile = SharedTile<Rows, Width>;

 public:
  __device__ __forceinline__ explicit MatrixDescriptor(Tile tile)
      : low_((tile.start.bits & 0x3ffff) / 16 | Tile::panel_bytes / 16 << 16) {}

  // Both are multiples of 8. The 16 columns of a K-major step must lie in one panel, and an MN-major operand
  // that starts inside a panel must end in it.
  __device__ __forceinline__ MatrixDescriptor from(u32 row, u32 column) const {
    return *this + Tile::plain_offset(row, column);
  }

  // The same place in a tile that lies `bytes` further on.
  __device__ __forceinline__ MatrixDescriptor operator+(u32 bytes) const { return after_chunks(bytes / 16); }

  __device__ __forceinline__ MatrixDescriptor after_chunks(u32 chunks) const {
    MatrixDescriptor moved = *this;
    moved.low_ += chunks;
    return moved;
  }

  __device__ __forceinline__ u64 bits() const {
    constexpr u64 eight_rows = 8 * Width / 16, swizzle = Width == 128 ? 1 : Width == 64 ? 2 : 3;
    return low_ | eight_rows << 32 | swizzle << 62;
  }

 private:
  u32 low_;
};

// Keeps the compiler from moving the computation or the use of these registers past this point.
template <int Count>
__device__ __forceinline__ void pin(float (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int Count>
__device__ __forceinline__ void pin(u32 (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Comes before a series of products. Name the operands that ordinary code has written.
template <class... Registers>
__device__ __forceinline__ void wgmma_fence(Registers&... written) {
  (pin(written), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all committed groups but the last `Pending`. Name the accumulators that are then complete.
template <int Pending, class... Registers>
__device__ __forceinline__ void wgmma_wait(Registers&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(results), ...);
}

// d (64 x 2 * Count) = a (64 x 16, four registers) * b, plus d if `add`.
template <class T, Major B, int Count, int Rows, int Width>
__device__ __forceinline__ void wgmma(float (&d)[Count], const u32* a, MatrixDescriptor<Rows, Width> b,
                                      bool add) {
  WgmmaShape<2 * Count>::template start<T, int(B)>(d, a, b.bits(), add);
}

// The same with a in shared memory.
template <class T, Major A, Major B, int Count, int RowsA, int WidthA, int RowsB, int WidthB>
__device__ __forceinline__ void wgmma(float (&d)[Count], MatrixDescriptor<RowsA, WidthA> a,
                                      MatrixDescriptor<RowsB, WidthB> b, bool add) {
  WgmmaShape<2 * Count>::template start<T, int(A), int(B)>(d, a.bits(), b.bits(), add);
}

// Warpgroups trade registers in the two arms of one branch, under __launch_bounds__(threads, 1). The count
// is a multiple of 8 from 24 to 256, and taking waits until others have given enough up.
template <int Registers>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace ww
