// A team of warps, in one block or in a cluster, splits the keys of one head and merges what comes of them
// itself. That saves a second kernel, but a long sequence has no more warps than a short one.
#pragma once

#include "attention/shares.cuh"
#include "cluster_post.cuh"
#include "shared_memory.cuh"

namespace ww::attention {

// Shared memory starts with `WarpBytes` for each warp, where it leaves its piece.
template <int ValueSize, int Blocks, int Warps, int WarpBytes>
class Team {
  static constexpr int most_rows = 16, quads = ValueSize / 4, threads = 32 * Warps;
  static constexpr int barrier_start = Warps * WarpBytes, inbox_start = barrier_start + 16;
  static_assert(most_rows * (ValueSize + 2) * sizeof(float) <= WarpBytes);

 public:
  static constexpr int shared_bytes =
      Blocks == 1 ? barrier_start : inbox_start + most_rows * quads * sizeof(PartialResult);

  __device__ __forceinline__ Team() {
    if constexpr (Blocks > 1) open_cluster(barrier(), 1);
  }

  __device__ __forceinline__ static u32 index() { return blockIdx.x / Blocks; }

  // If there are few steps, those warps that get some lie in different blocks.
  __device__ __forceinline__ static Piece own_piece(int batch, Span seen) {
    const int steps = steps_of(seen), size = ceil_div(steps, Blocks * Warps), offset = seen.begin / step_keys;
    const int member = threadIdx.x / 32 * Blocks + block();
    return {batch, 0, seen, offset + min(member * size, steps), offset + min((member + 1) * size, steps)};
  }

  __device__ __forceinline__ static Pieces pieces_of(u32 warp) {
    float* sums = shared_memory<float>(warp * WarpBytes);
    return {sums, sums + most_rows * ValueSize};
  }

  // All threads call it. One thread of the team then calls `store(row, quad, result)` for each four columns.
  // The order is fixed, so results repeat.
  template <class Store>
  __device__ __forceinline__ static void merge(int rows, Store store) {
    __syncthreads();
    if constexpr (Blocks > 1) await_cluster();
    const int items = min(rows, most_rows) * quads;
    for (int item = threadIdx.x; item < items; item += threads) {
      const PartialResult of_block = merge_every<1, Warps>(
          0, [&](int warp) { return pieces_of(warp).template load<quads>(item / quads, item % quads); });
      if constexpr (Blocks == 1)
        store(item / quads, item % quads, of_block);
      else
        send_to_block(of_block, inbox() + item / Blocks * Blocks + block(), barrier(), item % Blocks);
    }
    if constexpr (Blocks > 1) merge_inbox(items, store);
  }

 private:
  __device__ __forceinline__ static int block() { return blockIdx.x % Blocks; }
  __device__ __forceinline__ static u64* barrier() { return shared_memory<u64>(barrier_start); }
  __device__ __forceinline__ static PartialResult* inbox() {
    return shared_memory<PartialResult>(inbox_start);
  }

  // The blocks take the items in turn.
  template <class Store>
  __device__ __forceinline__ static void merge_inbox(int items, Store store) {
    const int own = (items + Blocks - 1 - block()) / Blocks;
    if (threadIdx.x == 0) barrier_expect(barrier(), own * Blocks * sizeof(PartialResult));
    barrier_wait_for_peers(barrier(), 0);
    for (int i = threadIdx.x; i < own; i += threads) {
      const int item = i * Blocks + block();
      store(item / quads, item % quads,
            merge_every<1, Blocks>(0, [&](int from) { return inbox()[i * Blocks + from]; }));
    }
  }
};

}  // namespace ww::attention
