// A left operand that is computed element by element, where TMA would load it. Two more warpgroups take the
// steps in turn, so that one computes while the other waits for memory. The kernel has one column of tiles,
// so each element is computed once.
#pragma once

#include "matmul/problem.cuh"
#include "pack.cuh"
#include "shared_tile.cuh"

namespace ww::gemm {

// Where the first of a thread's vectors lies in the operand. `Team` threads share a line, and take its
// vectors in turn. The thread goes on 128 / Team lines further down.
struct Corner {
  int line, vector;
};

// `compute(corner, vectors)` fills a thread's eight vectors of a step, with zeros outside the operand.
// `store(corner, vectors)` keeps them for other kernels.
template <int Team, class Compute, class Store>
struct Computed {
  static constexpr int team = Team;
  Compute compute;
  Store store;
};

template <int Team, class Compute, class Store>
__device__ __forceinline__ auto computed(Compute compute, Store store) {
  return Computed<Team, Compute, Store>{compute, store};
}

// Makes each of the packs depend on all. Otherwise ptxas saves registers by starting half of the loads late,
// and their latency counts twice.
template <class... Packs>
__device__ __forceinline__ void await_together(Packs (&... packs)[8]) {
  u32 zero = blockIdx.y;
#pragma unroll
  for (int i = 0; i < 8; ++i) zero &= (packs[i].words[0] & ...);
  const auto tie = [&](auto& pack) {
#pragma unroll
    for (u32& word : pack.words) word |= zero;
  };
#pragma unroll
  for (int i = 0; i < 8; ++i) (tie(packs[i]), ...);
}

// A warp's share of the ring's next stage. It counts as one of that stage's producers.
template <Config C, class P, class Ring>
__device__ __forceinline__ void compute_left(const P& pass, const Tile& tile, int step, Ring ring) {
  static_assert(C.rows == 128);
  constexpr bool is_k_major = P::form.left_is_k_major;
  constexpr u32 lines = is_k_major ? C.rows : 64, in_line = 1024 / lines, team = decltype(P::left)::team;
  // It seems to change with the step. Otherwise ptxas would keep all that follows from it, and spill that.
  const u32 thread = opaque(threadIdx.x + (step >> 31));
  // Eight threads store at once. The swizzle keeps them in different banks if their lines are `team` apart.
  const u32 seat = thread % team, number = thread % 128 / team;
  const u32 line = number / 8 * 8 + number % (8 / team) * team + number / (8 / team) % team;
  const Corner corner = {int((is_k_major ? tile.row : step) * lines + line),
                         int((is_k_major ? step : tile.row) * in_line + seat)};

  Pack<typename P::Type, 8> vectors[8];
  pass.left.compute(corner, vectors);
  ring.write([&](SharedAddress stage) {
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 down = i * team / in_line * (128 / team), across = i * team % in_line;
      const u32* words = vectors[i].words;
      store_shared(SharedTile<lines>{stage}.at(line + down, 8 * (seat + across)), words[0], words[1],
                   words[2], words[3]);
    }
  });
  pass.left.store(corner, vectors);  // Any earlier, the fence in `write` would wait for it.
}

}  // namespace ww::gemm
