// Barriers that the blocks of a cluster share.
#pragma once

#include "async_copy.cuh"

namespace ww {

// All threads call this once the first has initialised the barriers, and `await_cluster` before any uses
// those of another block.
__device__ __forceinline__ void publish_barriers() {
  if (threadIdx.x == 0) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void await_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in another block's shared memory.
__device__ __forceinline__ u32 in_block(SharedAddress own, u32 block) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own.bits), "r"(block));
  return address;
}

__device__ __forceinline__ void barrier_arrive_in_block(Barrier barrier, u32 block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier.address, block))
               : "memory");
}

// It counts among the bytes that the block's barrier expects.
__device__ __forceinline__ void store_in_block(SharedAddress place, u32 word, Barrier barrier, u32 block) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   in_block(place, block)),
               "r"(word), "r"(in_block(barrier.address, block))
               : "memory");
}

}  // namespace ww
