// Deals units of tiles to whichever cluster is free. Those of groups differ in length, so clusters that took
// them in turn would end far apart.
#pragma once

#include "cluster.cuh"
#include "shared_tile.cuh"
#include "warp.cuh"

namespace ww::gemm {

// The first block's producer draws each unit from a counter, and posts it to all warps of the cluster. It
// leads them by fewer tiles than there are slots, since a tile takes a stage at least.
template <int Blocks>
class Dealer {
  static constexpr int slots = 16;

 public:
  static constexpr int bytes = 16 * slots;

  __device__ __forceinline__ explicit Dealer(SharedAddress memory) : memory_(memory) {}

  __device__ __forceinline__ void initialise() const {
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) barrier_init(Barrier(memory_ + 16 * slot), 1);
  }

  // The producer of each block calls these two once in each tile. Only the second waits for the counter.
  __device__ __forceinline__ static u32 draw(int* counter) {
    u32 drawn = 0;  // ptxas would share an `add` among the warp, and wait for it at once.
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7ffffffe; }"
        : "+r"(drawn)
        : "l"(counter), "r"(u32(draws())));
    return drawn;
  }

  __device__ __forceinline__ void post(u32 drawn) const {
    const u32 unit = gridDim.x / Blocks + drawn;
    if constexpr (Blocks == 1) {
      if (draws()) store_shared(slot() + 8, unit), barrier_arrive(Barrier(slot()));
    } else {
      if (lane() == 0) barrier_expect(Barrier(slot()), sizeof unit);
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        if (draws()) store_in_block(slot() + 8, unit, Barrier(slot()), block);
      }
    }
  }

  // After each tile, for every warp: how many units further on the next one is.
  __device__ __forceinline__ u32 next() {
    if constexpr (Blocks == 1)
      barrier_wait(Barrier(slot()), taken_ / slots % 2);
    else
      barrier_wait_for_peers(Barrier(slot()), taken_ / slots % 2);
    u32 posted;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(posted) : "r"(slot().bits + 8) : "memory");
    const u32 last = unit_;
    unit_ = uniform(posted), ++taken_;
    return unit_ - last;
  }

 private:
  __device__ __forceinline__ static bool draws() { return blockIdx.x % Blocks == 0 && lane() == 0; }
  __device__ __forceinline__ SharedAddress slot() const { return memory_ + 16 * (taken_ % slots); }

  const SharedAddress memory_;
  u32 taken_ = 0, unit_ = blockIdx.x / Blocks;
};

}  // namespace ww::gemm
