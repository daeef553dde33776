// The pipeline of a block on sm_90a: a producer warp fills a ring of stages with TMA, and consumer warpgroups
// multiply what is in them with wgmma.
#pragma once

#include "cluster.cuh"
#include "warp.cuh"
#include "wgmma.cuh"

namespace ww {

__device__ __forceinline__ SharedAddress dynamic_shared_memory() {
  extern __shared__ __align__(1024) unsigned char pipeline_shared[];
  return SharedAddress(
      u32(uniform(SharedAddress(pipeline_shared).bits)));  // Or descriptors are built per lane.
}

// One thread's position in a ring of `Stages` buffers of `Bytes` each. If the `Blocks` of a cluster multicast
// into each other's, a stage is free once the consumers of all have released it.
template <int Stages, int Bytes, int Blocks = 1>
class Ring {
 public:
  static constexpr int bytes = Stages * Bytes, barrier_bytes = Stages * 16;

  __device__ __forceinline__ Ring(SharedAddress buffers, SharedAddress barriers)
      : buffers_(buffers), barriers_(barriers) {}

  // All threads call this.
  __device__ __forceinline__ void initialise(u32 consumer_warps, u32 producers = 1) const {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int stage = 0; stage < Stages; ++stage) {
        barrier_init(Barrier(barriers_ + 16 * stage), producers);
        barrier_init(Barrier(barriers_ + 16 * stage + 8), Blocks * consumer_warps);
      }
    }
    if constexpr (Blocks > 1) publish_barriers(), await_cluster();
  }

  __device__ __forceinline__ SharedAddress start() const { return buffers_; }
  __device__ __forceinline__ u32 stage() const { return stage_; }
  __device__ __forceinline__ u32 offset() const { return stage_ * Bytes; }
  __device__ __forceinline__ SharedAddress buffer() const { return buffers_ + offset(); }
  __device__ __forceinline__ Barrier full() const { return Barrier(barriers_ + 16 * stage_); }
  __device__ __forceinline__ Barrier empty() const { return Barrier(barriers_ + 16 * stage_ + 8); }

  __device__ __forceinline__ void advance() {
    if (Stages == 1 || ++stage_ == Stages) stage_ = 0, parity_ ^= 1;
  }

  // Past stages that are other consumers'.
  __device__ __forceinline__ void pass_over(u32 stages) {
    stage_ += stages;
    parity_ ^= stage_ / Stages % 2;
    stage_ %= Stages;
  }

  // The producer's turn: `copy(buffer, full)` starts copies of `bytes` in all.
  template <class Copy>
  __device__ __forceinline__ void fill(u32 bytes, Copy copy) {
    await_release();
    if (elected()) {
      barrier_expect(full(), bytes);
      copy(buffer(), full());
    }
    advance();
  }

  // The turn of each thread that copies a share with cp.async. It arrives at `landed` once that is in.
  template <class Copy>
  __device__ __forceinline__ void contribute(Barrier landed, Copy copy) {
    await_release();
    copy(buffer());
    vector_arrive(landed);
    advance();
  }

  // That of the warp that then shows their shares to wgmma, and counts as a producer. The same fence would
  // make a consumer wait for all its stores.
  __device__ __forceinline__ void relay(Barrier landed) {
    barrier_wait(landed, parity_);
    warp_proxy_fence();
    if (elected()) barrier_arrive(full());
    advance();
  }

  // A producer's turn, for a warp that stores its share of the buffer itself.
  template <class Store>
  __device__ __forceinline__ void write(Store store) {
    await_release();
    store(buffer());
    warp_proxy_fence();
    if (elected()) barrier_arrive(full());
    advance();
  }

  // The producer's last act: a block's barriers must outlive the arrivals of the others' consumers.
  __device__ __forceinline__ void outlive_peers() {
#pragma unroll 1
    for (int i = 0; Blocks > 1 && i < Stages; ++i) await_release(), advance();
  }

  // A consumer's. One that has loaded from the stage itself calls warp_proxy_fence() before it releases it.
  __device__ __forceinline__ void wait() const { await(full(), parity_); }
  __device__ __forceinline__ static void release(Barrier empty) {
    if constexpr (Blocks == 1) {
      if (elected()) barrier_arrive(empty);
    } else {
      if (lane() < Blocks) barrier_arrive_in_block(empty, lane());
    }
  }
  __device__ __forceinline__ void release() {
    release(empty());
    advance();
  }
  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) wait(), release();
  }

 private:
  __device__ __forceinline__ static void await(Barrier barrier, u32 parity) {
    if constexpr (Blocks == 1)
      barrier_wait(barrier, parity);
    else
      barrier_wait_for_peers(barrier, parity);
  }
  __device__ __forceinline__ void await_release() const { await(empty(), parity_ ^ 1); }

  SharedAddress buffers_, barriers_;
  u32 stage_ = 0, parity_ = 0;
};

// Runs `consume(warp)` in the first `Groups` warpgroups, and `produce()` in the next `Producers` warps,
// whose warpgroups give registers to the others. Barriers have been initialised.
template <int Groups, int Producers = 1, class Produce, class Consume>
__device__ __forceinline__ void specialise_warps(Produce produce, Consume consume) {
  constexpr int producer_registers = Groups != 2 ? 32 : Producers == 1 ? 24 : Producers <= 4 ? 56 : 96;
  constexpr int consumer_registers = Groups == 3 || Producers > 4 ? 160
                                     : Groups == 2                ? 252 - producer_registers / 2
                                                                  : 112;
  const int warp = uniform(threadIdx.x / 32);
  proxy_fence();
  __syncthreads();
  if (warp >= 4 * Groups) {
    if constexpr (Groups > 1) give_up_registers<producer_registers>();
    if (Producers == 1 ? warp == 4 * Groups : warp < 4 * Groups + Producers) produce();
  } else {
    if constexpr (Groups > 1) take_registers<consumer_registers>();
    consume(warp);
  }
}

}  // namespace ww
