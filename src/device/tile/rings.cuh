// How a tile kernel keeps track of its asynchronous copies.
#pragma once

#include "async_copy.cuh"

namespace ww {

// Two barriers for each stage of some tiles. Turns count from 0 and take the stages in rotation.
template <int Stages>
struct TileRing {
  u64* barriers;

  // A stage is free again when `warps` have released it.
  __device__ __forceinline__ void initialise(u32 warps) const {
#pragma unroll
    for (u32 stage = 0; stage < Stages; ++stage) {
      barrier_init(full(stage), 1);
      if (warps != 0) barrier_init(empty(stage), warps);
    }
  }

  __device__ __forceinline__ Barrier full(u32 turn) const { return barriers + turn % Stages; }
  __device__ __forceinline__ Barrier empty(u32 turn) const { return barriers + Stages + turn % Stages; }

  __device__ __forceinline__ void await(u32 turn) const { barrier_wait(full(turn), turn / Stages & 1); }

  __device__ __forceinline__ void release(u32 turn) const {
    __syncwarp();
    if (elected()) barrier_arrive(empty(turn));
  }

  // Of the turn that had this one's stage last.
  __device__ __forceinline__ void await_release(u32 turn) const {
    barrier_wait(empty(turn), ~(turn / Stages) & 1);
  }
};

// Makes the current phase wait for `bytes` more. It is no arrival.
__device__ __forceinline__ void barrier_add_bytes(Barrier barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier.address.bits), "r"(bytes)
               : "memory");
}

// __syncthreads for some of a block's warps.
template <int Id, int Threads>
__device__ __forceinline__ void synchronize_crew() {
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

// A thread's copy of an aligned vector, of which `lanes` exist if any does. The rest become zero.
template <int Lanes, class T, class Int>
__device__ __forceinline__ void copy_async(T* target, const T* base, Int offset, bool exists, int lanes) {
  const T* const source = base + (exists ? offset : 0);
  const u32 bytes = exists ? lanes * sizeof(T) : 0;
  if constexpr (Lanes * sizeof(T) == 16) {
    vector_load_async(target, source, bytes);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(target).bits),
                 "l"(source), "n"(Lanes * sizeof(T)), "r"(bytes)
                 : "memory");
  }
}

}  // namespace ww
