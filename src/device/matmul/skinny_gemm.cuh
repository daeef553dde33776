// The GEMM with few rows, which is bound by reading its weights once.
//
// The weights are mma.sync's wide operand, and bands of 8 rows its narrow one. Each warp streams its steps
// through a ring of its own, which runs on across tiles, and is first filled before the kernel waits for its
// predecessor. At a tile's end, the warps that split K add their sums in a fixed order.
//
// A thread takes neighbouring elements of K from both operands. That is not the order that mma.sync names,
// but a sum allows any.
#pragma once

#include "combine.cuh"
#include "dependent_launch.cuh"
#include "matmul/skinny_problem.cuh"
#include "mma.cuh"
#include "shared_memory.cuh"
#include "shared_tile.cuh"

namespace ww::gemm::skinny {

template <Config C>
class Gemm {
  static constexpr int threads = 32 * C.warps, along = C.warps / C.across, bands = (C.rows + 7) / 8;
  static constexpr int step_depth = 4 * C.run, run_vectors = C.run / 8;
  static constexpr bool is_held = C.held_steps > 0, starts_early = C.loads_early && is_dependent_launch;

  // A step of the left operand has a plane for each vector of a run, which a warp reads in one go. Planes lie
  // an odd number of shares apart, so that neighbouring vectors of a row fall in different banks too.
  static constexpr int share = 8 / run_vectors;
  static constexpr int plane_bytes = 16 * (run_vectors == 1 ? 4 * C.rows : (4 * C.rows / share | 1) * share);
  static constexpr int left_step_bytes = run_vectors * plane_bytes;

  static constexpr int stream_bytes = C.has_stream ? 2048 : 0,
                       slot_bytes = stream_bytes + word_pitch * C.words;
  static constexpr int ring_bytes = C.warps * C.stages * slot_bytes;
  static constexpr int sums_bytes = C.warps * ((C.rows + 1) / 2) * 128;

  using Sums = float[bands][4];

 public:
  static constexpr int shared_bytes =
      ring_bytes + sums_bytes + (is_held ? C.held_steps : along * C.stages) * left_step_bytes;

  // Fills the ring. If the kernel starts early, this reads nothing but weights.
  template <class... Problems>
  __device__ __forceinline__ void start(const Problems&... problems) {
    ((problems.has_this_block() ? start_one(problems) : void()), ...);
  }

  // For a prologue, which comes between `start` and `finish`.
  template <class T>
  __device__ __forceinline__ static void hold(int row, int vector, const Pack<T, 8>& values) {
    store_shared(left_place(0, row, vector), values.words[0], values.words[1], values.words[2],
                 values.words[3]);
  }

  // Over each team of neighbouring threads. All threads call it.
  template <int Team, class State>
  __device__ __forceinline__ static void combine(State& state) {
    combine_lanes<lanes_within(Team)>(state);
    if constexpr (Team > 32) {
      State* of_warp = shared_memory<State>(ring_bytes);
      __syncthreads();
      if (lane() == 0) of_warp[warp()] = state;
      __syncthreads();
      state =
          merge_every<1, Team / 32>(0, [&](int k) { return of_warp[threadIdx.x / Team * (Team / 32) + k]; });
    }
  }

  template <class... Problems>
  __device__ __forceinline__ void finish(const Problems&... problems) {
    ((problems.has_this_block() ? finish_one(problems) : void()), ...);
  }

 private:
  // Where a block is among its tiles. In a round, each warp does one step.
  struct Cursor {
    u32 unit;
    int batch, split, first_column, round, last_round;
  };

  __device__ __forceinline__ static u32 warp() { return threadIdx.x / 32; }
  __device__ __forceinline__ static u32 slab() { return warp() % C.across; }
  __device__ __forceinline__ static int step_of(const Cursor& at) {
    return at.round * along + warp() / C.across;
  }

  __device__ __forceinline__ static SharedAddress slot_of(int stage) {
    return SharedAddress(shared_memory<u8>(0)) + (warp() * C.stages + stage) * slot_bytes;
  }
  __device__ __forceinline__ static SharedAddress left_place(u32 step, u32 row, u32 vector) {
    const u32 run = vector / run_vectors;
    return SharedAddress(shared_memory<u8>(ring_bytes + sums_bytes)) + (step + run / 4) * left_step_bytes +
           vector % run_vectors * plane_bytes + (row * 4 + run % 4) * 16;
  }
  __device__ __forceinline__ static u32 left_step(const Cursor& at, int stage) {
    return is_held ? step_of(at) : warp() / C.across * C.stages + stage;
  }
  __device__ __forceinline__ static SharedAddress sum_place(u32 warp, u32 row, u32 weight_row) {
    return SharedAddress(shared_memory<u8>(ring_bytes)) + warp * (sums_bytes / C.warps) +
           ((row * 16 + weight_row) ^ (row / 2 % 4 * 8)) * 4;
  }

  // Of a vector that holds `count` elements from `first` on, the bytes that lie before `end`.
  __device__ __forceinline__ static u32 bytes_before(int end, int first, int count, bool exists) {
    return !exists ? 0 : end % count == 0 ? 16 : u32(min(end - first, count)) * 16 / count;
  }

  template <class P>
  __device__ __forceinline__ static u32 tiles_across(const P& problem) {
    return ceil_div(problem.extents.columns, C.across * P::slab_columns);
  }

  template <class P>
  __device__ __forceinline__ static bool is_at_end(const P& problem, const Cursor& at) {
    return at.unit >= problem.extents.batches * problem.extents.splits * tiles_across(problem);
  }

  template <class P>
  __device__ __forceinline__ static Cursor cursor_at(const P& problem, u32 unit) {
    const u32 splits = problem.extents.splits, sheet = unit / tiles_across(problem), split = sheet % splits;
    const u32 rounds = ceil_div(problem.extents.depth, along * step_depth);
    return {unit,
            int(sheet / splits),
            int(split),
            int(unit % tiles_across(problem) * C.across * P::slab_columns),
            int(rounds * split / splits),
            int(rounds * (split + 1) / splits) - 1};
  }

  template <class P>
  __device__ __forceinline__ static Cursor first_cursor(const P& problem) {
    return cursor_at(problem, blockIdx.x - problem.extents.first_block);
  }

  template <class P>
  __device__ __forceinline__ static void advance(const P& problem, Cursor& at) {
    if (at.round++ == at.last_round) at = cursor_at(problem, at.unit + problem.extents.blocks);
  }

  // The start of the `run`-th run of this warp's step, in one of its slab's 16 vectors.
  template <class P>
  __device__ __forceinline__ static Element weight(const Cursor& at, u32 weight_row, u32 run) {
    return {at.batch, int(weight_row / P::slab_columns),
            int(at.first_column + slab() * P::slab_columns + weight_row % P::slab_columns),
            int(step_of(at) * step_depth + run * C.run)};
  }

  // Sizes are mostly constants, and whole tiles then need no checks.
  template <class P>
  __device__ __forceinline__ static bool has_column(const P& problem, int column) {
    return problem.extents.columns % (C.across * P::slab_columns) == 0 || column < problem.extents.columns;
  }
  template <class P>
  __device__ __forceinline__ static bool has_k(const P& problem, int k) {
    return problem.extents.depth % (along * step_depth) == 0 || k < problem.extents.depth;
  }
  template <class P>
  __device__ __forceinline__ static bool exists(const P& problem, const Element& weight) {
    return has_column(problem, weight.index) && has_k(problem, weight.k);
  }

  // Places in a slot, free of bank conflicts. Eight vectors that are not K-major are a matrix for ldmatrix.
  __device__ __forceinline__ static u32 word_offset(u32 half) {
    return stream_bytes + (32 * half + lane()) * 4;
  }
  __device__ __forceinline__ static u32 k_major_offset(u32 row, u32 vector) {
    return (row * 8 + (vector ^ row % 2)) * 16;
  }
  __device__ __forceinline__ static u32 transposed_offset(u32 matrix, u32 row) {
    return (matrix * 8 + (row ^ matrix % 4 * 2)) * 16;
  }

  // What lies outside the weights becomes zero.
  template <class P>
  __device__ __forceinline__ static void load_stream(const P& problem, const Cursor& at, SharedAddress slot) {
    const Extents& extents = problem.extents;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (P::is_k_major) {
        const u32 row = 4 * i + lane() / 8, half = lane() % 2;
        const Element first = weight<P>(at, row, lane() % 8 / 2);
        const int k = first.k + half * C.run / 2;
        vector_load_async(
            slot + k_major_offset(row, lane() % 8), static_cast<const u8*>(problem.stream(first)) + 16 * half,
            bytes_before(extents.depth, k, C.run / 2, has_column(problem, first.index) && has_k(problem, k)));
      } else {
        Element first = weight<P>(at, lane() % 2 * 8, i);
        first.k += lane() / 2;
        vector_load_async(slot + transposed_offset(lane() / 4 * 2 + lane() % 2, 2 * i + lane() / 2 % 2),
                          problem.stream(first),
                          bytes_before(extents.columns, first.index, 8, exists(problem, first)));
      }
    }
  }

  // Each thread copies those of its own runs.
  template <class P>
  __device__ __forceinline__ static void load_words(const P& problem, const Cursor& at, SharedAddress slot) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element first = weight<P>(at, 8 * half + lane() / 4, lane() % 4);
      if (exists(problem, first)) problem.copy_words(first, WordCopier{slot + word_offset(half)});
    }
  }

  template <class P>
  __device__ __forceinline__ static void load_left(const P& problem, int batch, u32 row, int k,
                                                   SharedAddress target) {
    if (row >= problem.extents.rows) return;  // Its sums are of no use, and touch no others.
    vector_load_async(target, problem.left(Element{batch, 0, int(row), k}),
                      bytes_before(problem.extents.depth, k, 8, has_k(problem, k)));
  }

  // The warps that lie side by side share the work.
  template <class P>
  __device__ __forceinline__ static void load_left_step(const P& problem, const Cursor& at, int stage) {
    constexpr int in_row = step_depth / 8;
#pragma unroll
    for (int first = 0; first < C.rows * in_row; first += 32 * C.across) {
      const u32 which = first + 32 * slab() + lane(), row = which / in_row, vector = which % in_row;
      load_left(problem, at.batch, row, step_of(at) * step_depth + 8 * vector,
                left_place(left_step(at, stage), row, vector));
    }
  }

  // Of a prologue, only the zeros that follow K.
  template <class P>
  __device__ __forceinline__ static void load_held(const P& problem) {
    const u32 first = C.has_prologue ? problem.extents.depth / 8 : 0,
              in_row = ceil_div(problem.extents.depth, step_depth) * (step_depth / 8) - first;
#pragma unroll 2
    for (u32 which = threadIdx.x; which < problem.extents.rows * in_row; which += threads) {
      const u32 row = which / in_row, vector = first + which % in_row;
      if constexpr (C.has_prologue)
        store_shared(left_place(0, row, vector), 0, 0, 0, 0);
      else
        load_left(problem, 0, row, 8 * vector, left_place(0, row, vector));
    }
    vector_commit();
  }

  template <bool Weights, bool Left, class P>
  __device__ __forceinline__ void load_next(const P& problem, int stage) {
    if (!is_at_end(problem, ahead_)) {
      if constexpr (Weights && C.has_stream) load_stream(problem, ahead_, slot_of(stage));
      if constexpr (Weights && C.words > 0) load_words(problem, ahead_, slot_of(stage));
      if constexpr (Left) load_left_step(problem, ahead_, stage);
      advance(problem, ahead_);
    }
    vector_commit();
  }

  template <bool Weights, bool Left, class P>
  __device__ __forceinline__ void fill_ring(const P& problem) {
    ahead_ = first_cursor(problem);
#pragma unroll 1
    for (int stage = 0; stage < C.stages - 1; ++stage) load_next<Weights, Left>(problem, stage);
  }

  template <class P>
  __device__ __forceinline__ void start_one(const P& problem) {
    if constexpr (is_held && !starts_early) load_held(problem);
    fill_ring<true, !is_held && !starts_early>(problem);
  }

  template <class P>
  __device__ __forceinline__ void finish_one(const P& problem) {
    if constexpr (is_held) {
      if constexpr (starts_early) load_held(problem);
      if constexpr (!C.has_prologue) vector_wait<starts_early ? 0 : C.stages - 1>();
      __syncthreads();
    } else if constexpr (starts_early) {
      fill_ring<false, true>(problem);
    }
    int stage = 0;
#pragma unroll 1
    for (Cursor at = first_cursor(problem); !is_at_end(problem, at);
         at = cursor_at(problem, at.unit + problem.extents.blocks)) {
      Epilogue<P> epilogue(problem, at);
      Sums sums = {};
#pragma unroll 1
      for (; at.round <= at.last_round; ++at.round) {
        vector_wait<C.stages - 2>();
        is_held || C.across == 1 ? __syncwarp() : __syncthreads();
        load_next<true, !is_held>(problem, (stage == 0 ? C.stages : stage) - 1);
        if (has_k(problem, step_of(at) * step_depth)) multiply(problem, at, stage, sums);
        stage = stage == C.stages - 1 ? 0 : stage + 1;
      }
      epilogue.run(sums);
    }
  }

  // This thread's runs, in the upper and the lower half of its slab.
  template <class P>
  __device__ __forceinline__ static void read_weights(const P& problem, const Cursor& at, SharedAddress slot,
                                                      u32 (&pairs)[2][C.run / 2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Run<C> run = {};
#pragma unroll
      for (int i = 0; i < (C.has_stream ? 2 : 0); ++i) {
        const u32 row = 8 * half + lane() / 4;
        if constexpr (P::is_k_major)
          load_shared(run.stream + 4 * i, slot + k_major_offset(row, lane() % 4 * 2 + i));
        else
          load_matrices_transposed(run.stream + 4 * i,
                                   slot + transposed_offset((4 * i + lane() / 8) * 2 + half, lane() % 8));
      }
#pragma unroll
      for (int i = 0; i < C.words; ++i) run.words[i] = load_shared(slot + word_offset(half) + i * word_pitch);
      if constexpr (P::is_decoded) {
        if (const Element first = weight<P>(at, 8 * half + lane() / 4, lane() % 4); exists(problem, first)) {
          problem.decode(first, run, pairs[half]);
          continue;
        }
      }
#pragma unroll
      for (int i = 0; i < C.run / 2; ++i) pairs[half][i] = P::is_decoded ? 0 : run.stream[i % 8];
    }
  }

  template <class P>
  __device__ __forceinline__ static void multiply(const P& problem, const Cursor& at, int stage, Sums& sums) {
    u32 pairs[2][C.run / 2];
    read_weights(problem, at, slot_of(stage), pairs);
#pragma unroll
    for (int vector = 0; vector < run_vectors; ++vector) {
#pragma unroll
      for (int band = 0; band < bands; ++band) {
        const u32 row = min(8 * band + lane() / 4, C.rows - 1);
        u32 left[4];
        load_shared(left, left_place(left_step(at, stage), row, lane() % 4 * run_vectors + vector));
#pragma unroll
        for (int i = 4 * vector; i < 4 * vector + 4; i += 2) {
          const u32 weights[4] = {pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]};
          mma<typename P::Type>(sums[band], weights, left + i % 4);
        }
      }
    }
  }

  // Of one tile. Where a thread has few results, their operands are loaded before the products.
  template <class P>
  class Epilogue {
    static constexpr int columns = C.across * P::slab_columns,
                         turns = (C.rows * columns + threads - 1) / threads;
    static constexpr bool fetches_ahead = turns <= 2;

   public:
    __device__ __forceinline__ Epilogue(const P& problem, const Cursor& tile)
        : problem_(problem), tile_(tile) {
      if constexpr (fetches_ahead)
        for_each_point([&](int turn, const Point& at) { fetched_[turn] = problem.fetch(at); });
    }

    __device__ __forceinline__ void run(const Sums& sums) const {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4 * bands; ++i) {
        const u32 row = i / 4 * 8 + lane() % 4 * 2 + i % 2;
        if (row < C.rows)
          store_shared(sum_place(warp(), row, fragment_row(i) + lane() / 4),
                       __float_as_uint(sums[i / 4][i % 4]));
      }
      __syncthreads();
      for_each_point([&](int turn, const Point& at) {
        const auto fetched = fetches_ahead ? fetched_[turn] : problem_.fetch(at);
        const u32 column = at.column - tile_.first_column;
        float totals[P::parts];
#pragma unroll
        for (int part = 0; part < P::parts; ++part) {
#pragma unroll
          for (int k = 0; k < along; ++k) {
            const float sum = __uint_as_float(load_shared(sum_place(
                k * C.across + column / P::slab_columns, at.row, 8 * part + column % P::slab_columns)));
            totals[part] = k == 0 ? sum : totals[part] + sum;
          }
        }
        problem_.apply(at, totals, fetched);
      });
    }

   private:
    template <class Visit>
    __device__ __forceinline__ void for_each_point(Visit visit) const {
#pragma unroll 2
      for (int turn = 0; turn < turns; ++turn) {
        const u32 which = turn * threads + threadIdx.x;
        const Point at{tile_.batch, tile_.split, int(which / columns),
                       int(tile_.first_column + which % columns)};
        if (at.row < problem_.extents.rows && at.column < problem_.extents.columns) visit(turn, at);
      }
    }

    const P& problem_;
    const Cursor tile_;
    decltype(problem_.fetch(Point{})) fetched_[fetches_ahead ? turns : 1] = {};
  };

  Cursor ahead_ = {};  // The next step to load.
};

}  // namespace ww::gemm::skinny
