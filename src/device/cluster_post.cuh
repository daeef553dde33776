// The blocks of a cluster write their results into each other's shared memory. See combine.cuh.
#pragma once

#include "cluster.cuh"
#include "combine.cuh"

namespace ww {

// All threads call this first, and `await_cluster` before the first put. Each exchange has its own barrier.
__device__ __forceinline__ void open_cluster(u64* barriers, int exchanges) {
  if (threadIdx.x == 0) {
    for (int k = 0; k < exchanges; ++k) barrier_init(barriers + k, 1);
  }
  publish_barriers();
}

// Stores at the same place in that block's shared memory, and counts the bytes on its barrier.
template <class State>
__device__ __forceinline__ void send_to_block(const State& state, State* place, u64* barrier, u32 block) {
  const auto bits = copy_bits<Words<State>>(state);
  const u32 target = in_block(place, block), signal = in_block(barrier, block);
#pragma unroll
  for (int k = 0; k < bits.count; ++k) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     target + 4 * k),
                 "r"(bits.words[k]), "r"(signal)
                 : "memory");
  }
}

template <class State, int Slots, int Blocks>
struct ClusterPost {
  static constexpr int blocks = Blocks;
  State* inbox;  // Blocks * Slots.
  u64* barrier;

  template <int Sharers>
  __device__ __forceinline__ void put(const State& state, int slot, int part) const {
    for (int block = part; block < Blocks; block += Sharers)
      send_to_block(state, inbox + blockIdx.x % Blocks * Slots + slot, barrier, block);
  }

  __device__ __forceinline__ bool wait() const {
    if (threadIdx.x == 0) barrier_expect(barrier, Blocks * Slots * sizeof(State));
    barrier_wait_for_peers(barrier, 0);
    return true;
  }

  __device__ __forceinline__ State get(int slot, int block) const { return inbox[block * Slots + slot]; }
};

}  // namespace ww
