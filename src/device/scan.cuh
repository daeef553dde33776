// Scanning a tile that a team of threads holds. Each item becomes the merge of `carry` and all items up to
// itself, and `carry` that of the whole tile. Successive calls must take turns between two scratch areas.
#pragma once

#include "combine.cuh"

namespace ww {

template <class State>
__device__ __forceinline__ State merged(State earlier, const State& later) {
  earlier.merge(later);
  return earlier;
}

template <int Lanes, class State>
__device__ __forceinline__ State from_lane(const State& state, int lane) {
  return for_each_word(state, [&](u32 word) { return __shfl_sync(~0u, word, lane, Lanes); });
}

// Over each group of `Lanes` lanes: returns the merge of the lanes before, and leaves their total in `state`.
template <int Lanes, class State>
__device__ __forceinline__ State scan_lanes(State& state) {
  if constexpr (Lanes == 1) return State();
  const int lane = threadIdx.x % Lanes;
  const auto from_before = [&](int distance) {
    return for_each_word(state, [&](u32 word) { return __shfl_up_sync(~0u, word, distance, Lanes); });
  };
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const State earlier = from_before(distance);
    if (lane >= distance) state = merged(earlier, state);
  }
  const State before = from_before(1);
  state = from_lane<Lanes>(state, Lanes - 1);
  return lane == 0 ? State() : before;
}

// The order is by step, then by thread, then by lane. A team is part of a warp, or the whole block; then it
// has at most 32 / Steps warps, and `scratch` has room for 32 states.
template <int Sharers, class State, int Steps, int Width>
__device__ __forceinline__ void scan_row(State (&items)[Steps][Width], State (&carry)[1], State* scratch) {
  constexpr int lanes = lanes_within(Sharers), warps = Sharers / lanes;
  State before[Steps], totals[Steps];
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
#pragma unroll
    for (int lane = 1; lane < Width; ++lane)
      items[step][lane] = merged(items[step][lane - 1], items[step][lane]);
    totals[step] = items[step][Width - 1];
    before[step] = scan_lanes<lanes>(totals[step]);
    if (warps > 1 && threadIdx.x % 32 == 0) scratch[step * warps + threadIdx.x / 32] = totals[step];
  }

  if constexpr (warps > 1) {
    __syncthreads();
    State total = threadIdx.x % 32 < Steps * warps ? scratch[threadIdx.x % 32] : State();
    const State earlier = merged(carry[0], scan_lanes<32>(total));
#pragma unroll
    for (int step = 0; step < Steps; ++step)
      before[step] = merged(from_lane<32>(earlier, step * warps + threadIdx.x / 32), before[step]);
    carry[0].merge(total);
  } else {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      before[step] = merged(carry[0], before[step]);
      carry[0].merge(totals[step]);
    }
  }

#pragma unroll
  for (int step = 0; step < Steps; ++step) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) items[step][lane] = merged(before[step], items[step][lane]);
  }
}

// A tile's total, for the other blocks of a cooperative launch. It starts out zero, and each word arrives
// with a mark of its own, so no fence is needed.
template <class State>
struct Letter {
  u64 words[Words<State>::count];

  __device__ __forceinline__ void write(const State& state) {
    const auto bits = copy_bits<Words<State>>(state);
#pragma unroll
    for (int k = 0; k < bits.count; ++k)
      asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(words + k), "l"(1ull << 32 | bits.words[k])
                   : "memory");
  }

  // Returns whether all of it has arrived.
  __device__ __forceinline__ bool read(Words<State>& bits) const {
    bool is_whole = true;
#pragma unroll
    for (int k = 0; k < bits.count; ++k) {
      u64 word;
      asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(words + k) : "memory");
      bits.words[k] = u32(word);
      is_whole &= word >> 32 != 0;
    }
    return is_whole;
  }
};

// Waits for this thread's share of the `Count` letters before that of `tile`, and merges them in a fixed
// order.
template <int Threads, int Count, class State, class Int>
__device__ __forceinline__ State read_letters(const Letter<State>* letters, Int tile) {
  constexpr int share = (Count + Threads - 1) / Threads;
  Words<State> totals[share];
  for (bool have_arrived = false; !have_arrived;) {
    have_arrived = true;
#pragma unroll
    for (int k = 0; k < share; ++k) {
      const int back = 1 + k * Threads + threadIdx.x;
      totals[k] = copy_bits<Words<State>>(State());
      if (back <= Count && back <= tile) have_arrived &= letters[tile - back].read(totals[k]);
    }
  }
  return merge_every<1, share>(0, [&](int k) { return copy_bits<State>(totals[k]); });
}

// Threads form `Down` rows of `Across`, and each lane is a column. The order is by row of threads, then by
// step. `scratch` has room for Width states of each thread.
template <int Across, int Down, class State, int Steps, int Width>
__device__ __forceinline__ void scan_columns(State (&items)[Steps][Width], State (&carry)[Width],
                                             State* scratch) {
  struct alignas(sizeof(State) * Width % 16 == 0 ? 16 : alignof(State)) Lanes {
    State of[Width];
  } own, before;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
#pragma unroll
    for (int step = 1; step < Steps; ++step)
      items[step][lane] = merged(items[step - 1][lane], items[step][lane]);
    own.of[lane] = items[Steps - 1][lane];
    before.of[lane] = carry[lane];
  }

  auto* totals = reinterpret_cast<Lanes*>(scratch);
  if constexpr (Down > 1) {
    totals[threadIdx.x] = own;
    __syncthreads();
  }
#pragma unroll 8
  for (int row = 0; row < Down; ++row) {
    const Lanes total = Down > 1 ? totals[row * Across + threadIdx.x % Across] : own;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      if (row == threadIdx.x / Across) before.of[lane] = carry[lane];
      carry[lane].merge(total.of[lane]);
    }
  }

#pragma unroll
  for (int step = 0; step < Steps; ++step) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) items[step][lane] = merged(before.of[lane], items[step][lane]);
  }
}

}  // namespace ww
