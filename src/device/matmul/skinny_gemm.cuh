// The GEMM with few rows, which is bound by reading its weights once.
//
// The weights are the tensor cores' wide operand, and bands of 8 rows their narrow one. Each warp streams its
// steps through a ring of its own, which runs on across tiles, and is first filled before the kernel waits
// for its predecessor. At a tile's end, the warps that split K add their sums in a fixed order.
//
// A thread takes neighbouring elements of K from both operands. That is not the order that the tensor cores
// name, but a sum allows any.
#pragma once

#include "combine.cuh"
#include "dependent_launch.cuh"
#include "matmul/skinny_problem.cuh"
#include "matmul/skinny_wgmma.cuh"
#include "mma.cuh"
#include "shared_memory.cuh"

namespace ww::gemm::skinny {

template <Config C>
class Gemm {
  static constexpr int threads = 32 * C.warps, along = C.warps / C.across, bands = (C.rows + 7) / 8;
  static constexpr int step_depth = 4 * C.run;
  static constexpr bool is_held = C.held_steps > 0, starts_early = C.loads_early && is_dependent_launch;

  using Left = LeftLayout<C>;
  static constexpr int run_vectors = Left::run_vectors, row_vectors = Left::row_vectors;
  static constexpr int share_rows = 4 * 32 / row_vectors;  // What a warp copies of a step in one go.

  static constexpr int stream_bytes = C.has_stream ? 2048 : 0,
                       slot_bytes = stream_bytes + word_pitch * C.words;
  static constexpr int ring_start =
                           ((is_held ? C.held_steps : along * C.stages) * Left::step_bytes + 127) / 128 * 128,
                       sums_start = ring_start + C.warps * C.stages * slot_bytes;
  static constexpr int warp_sums_bytes = (along > 1 ? (C.rows + 1) / 2 : 1) * 128;
  static_assert(!C.uses_wgmma || (along == 1 && C.warps % 4 == 0 && !is_held && C.run >= 32));

  static constexpr bool streams_left = !is_held && !C.uses_wgmma;  // Along with the weights.
  using Sums = float[4 * bands];
  using Runs = Run<C>[2];  // A thread's, in the upper and the lower half of its slab.

 public:
  static constexpr int shared_bytes = sums_start + C.warps * warp_sums_bytes;

  // Fills the ring. If the kernel starts early, this reads nothing but weights.
  template <class... Problems>
  __device__ __forceinline__ void start(const Problems&... problems) {
    ((problems.has_this_block() ? start_one(problems) : void()), ...);
  }

  // For a prologue, which comes between `start` and `finish`.
  template <class T>
  __device__ __forceinline__ static void hold(int row, int vector, const Pack<T, 8>& values) {
    store_shared(shared(Left::offset(row, vector)), values.words[0], values.words[1], values.words[2],
                 values.words[3]);
  }

  // Over each team of neighbouring threads. All threads call it.
  template <int Team, class State>
  __device__ __forceinline__ static void combine(State& state) {
    combine_lanes<lanes_within(Team)>(state);
    if constexpr (Team > 32) {
      State* of_warp = shared_memory<State>(sums_start);
      __syncthreads();
      if (lane() == 0) of_warp[warp()] = state;
      __syncthreads();
      const u32 team = min(threadIdx.x / Team, threads / Team - 1);  // Threads may be left over.
      state = merge_every<1, Team / 32>(0, [&](int k) { return of_warp[team * (Team / 32) + k]; });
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
  __device__ __forceinline__ static u32 slab() { return along == 1 ? warp() : warp() % C.across; }
  __device__ __forceinline__ static u32 place_along() { return along == 1 ? 0 : warp() / C.across; }
  __device__ __forceinline__ static int step_of(const Cursor& at) { return at.round * along + place_along(); }

  __device__ __forceinline__ static SharedAddress shared(u32 offset) {
    return SharedAddress(shared_memory<u8>(0)) + offset;
  }
  // Of the first slot of this warp's ring.
  __device__ __forceinline__ static SharedAddress in_ring(u32 offset) {
    return shared(ring_start + warp() * C.stages * slot_bytes + offset);
  }
  // The compiler would rather compute a value anew in each step than give it a register.
  __device__ __forceinline__ static u32 kept(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
  }
  __device__ __forceinline__ static SharedAddress left_step(const Cursor& at, int stage) {
    return shared((is_held ? step_of(at) : place_along() * C.stages + stage) * Left::step_bytes);
  }
  __device__ __forceinline__ static SharedAddress sum_place(u32 warp, u32 row, u32 weight_row) {
    return shared(sums_start + warp * warp_sums_bytes + ((row * 16 + weight_row) ^ (row / 2 % 4 * 8)) * 4);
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
  __device__ __forceinline__ static u32 units(const P& problem) {
    return problem.extents.batches * problem.extents.splits * tiles_across(problem);
  }

  // Mostly a constant. The cursor then only counts rounds.
  template <class P>
  __device__ __forceinline__ static bool has_one_tile(const P& problem) {
    return units(problem) == problem.extents.blocks;
  }

  template <class P>
  __device__ __forceinline__ static bool is_at_end(const P& problem, const Cursor& at) {
    return has_one_tile(problem) ? at.round > at.last_round : at.unit >= units(problem);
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

  // Returns whether that leads to another tile.
  template <class P>
  __device__ __forceinline__ static bool advance(const P& problem, Cursor& at) {
    if (at.round++ != at.last_round || has_one_tile(problem)) return false;
    at = cursor_at(problem, at.unit + problem.extents.blocks);
    return true;
  }

  // The start of the `run`-th run of this warp's step, in one of its slab's 16 vectors.
  template <class P>
  __device__ __forceinline__ static Element weight(const Cursor& at, u32 weight_row, u32 run) {
    return {at.batch, int(weight_row / P::slab_columns),
            int(at.first_column + slab() * P::slab_columns + weight_row % P::slab_columns),
            int(step_of(at) * step_depth + run * C.run)};
  }

  // The start of this thread's run in a half of its slab.
  template <class P>
  __device__ __forceinline__ Element own_run(const Cursor& at, int half) const {
    return {at.batch, 8 * half / P::slab_columns,
            int(at.first_column + own_column_ + 8 * half % P::slab_columns),
            int((at.round * along * 4 + own_run_) * C.run)};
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

  // The same in a step that is multiplied. A warp skips one that lies wholly outside, unless it uses wgmma. A
  // check that remains keeps all of a step's pairs in registers at once.
  template <class P>
  __device__ __forceinline__ static bool has_run(const P& problem, const Element& first) {
    const Extents& extents = problem.extents;
    return ((!C.uses_wgmma && extents.columns % P::slab_columns == 0) || has_column(problem, first.index)) &&
           (extents.depth % step_depth == 0 || first.k < extents.depth);
  }

  // Places in a slot, free of bank conflicts. Eight vectors that are not K-major are a matrix for ldmatrix.
  __device__ __forceinline__ static u32 k_major_offset(u32 row, u32 vector) {
    return (row * 8 + (vector ^ row % 2)) * 16;
  }
  __device__ __forceinline__ static u32 transposed_offset(u32 matrix, u32 row) {
    return (matrix * 8 + (row ^ matrix % 4 * 2)) * 16;
  }

  // Where the `i`-th of the four vectors starts that a thread copies in a step. If they are K-major, every
  // other thread's lies half a run further on.
  template <class P>
  __device__ __forceinline__ static Element copied(const Cursor& at, int i) {
    if constexpr (P::is_k_major) return weight<P>(at, 4 * i + lane() / 8, lane() % 8 / 2);
    Element first = weight<P>(at, lane() % 2 * 8, i);
    first.k += lane() / 2;
    return first;
  }

  template <class P>
  __device__ __forceinline__ static const u8* address_of(const P& problem, const Element& weight) {
    return static_cast<const u8*>(problem.stream(weight));
  }

  template <class P>
  __device__ __forceinline__ void aim_at_tile(const P& problem) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sources_[i] = address_of(problem, copied<P>(ahead_, i)) + (P::is_k_major ? lane() % 2 * 16 : 0);
  }

  // What lies outside the weights becomes zero.
  template <class P>
  __device__ __forceinline__ void load_stream(const P& problem, u32 slot) {
    const Extents& extents = problem.extents;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Element first = copied<P>(ahead_, i);
      if constexpr (P::is_k_major) {
        const int k = first.k + lane() % 2 * C.run / 2;
        vector_load_async(
            copy_target_ + slot + 512 * i, sources_[i],
            bytes_before(extents.depth, k, C.run / 2, has_column(problem, first.index) && has_k(problem, k)));
      } else {
        vector_load_async(
            in_ring(slot + transposed_offset(lane() / 4 * 2 + lane() % 2, 2 * i + lane() / 2 % 2)),
            sources_[i], bytes_before(extents.columns, first.index, 8, exists(problem, first)));
      }
      sources_[i] += address_of(problem, {0, first.part, 0, along * step_depth}) -
                     address_of(problem, {0, first.part, 0, 0});
    }
  }

  // Each thread copies those of its own runs.
  template <class P>
  __device__ __forceinline__ void load_words(const P& problem, u32 slot) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element first = own_run<P>(ahead_, half);
      if (exists(problem, first)) problem.copy_words(first, WordCopier{own_words_ + slot + 128 * half});
    }
  }

  template <class P>
  __device__ __forceinline__ static void load_left(const P& problem, int batch, u32 row, int k,
                                                   SharedAddress target) {
    if (row >= problem.extents.rows) return;  // Its sums are of no use, and touch no others.
    vector_load_async(target, problem.left(Element{batch, 0, int(row), k}),
                      bytes_before(problem.extents.depth, k, 8, has_k(problem, k)));
  }

  // The warps that lie side by side share the rows of a step.
  template <class Visit>
  __device__ __forceinline__ static void for_each_share(Visit visit) {
#pragma unroll
    for (int first = 0; first < C.rows; first += C.across * share_rows) {
      if (const u32 first_row = first + slab() * share_rows; first_row < C.rows) visit(first_row);
    }
  }

  template <class P>
  __device__ __forceinline__ static void load_left_step(const P& problem, const Cursor& at, int stage) {
    for_each_share([&](u32 first_row) {
#pragma unroll
      for (int i = 0; i < share_rows && i < C.rows; i += 32 / row_vectors) {
        const u32 row = first_row + i + lane() / row_vectors, vector = lane() % row_vectors;
        load_left(problem, at.batch, row, step_of(at) * step_depth + 8 * vector,
                  left_step(at, stage) + Left::offset(row, vector));
      }
    });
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
        store_shared(shared(Left::offset(row, vector)), 0, 0, 0, 0);
      else
        load_left(problem, 0, row, 8 * vector, shared(Left::offset(row, vector)));
    }
    vector_commit();
  }

  template <bool Weights, bool Rows, class P>
  __device__ __forceinline__ void load_next(const P& problem, int stage) {
    if (!is_at_end(problem, ahead_)) {
      if constexpr (Weights && C.has_stream) load_stream(problem, stage * slot_bytes);
      if constexpr (Weights && C.words > 0) load_words(problem, stage * slot_bytes);
      if constexpr (Rows) load_left_step(problem, ahead_, stage);
      if (advance(problem, ahead_)) {
        if constexpr (Weights && C.has_stream) aim_at_tile(problem);
      }
    }
    vector_commit();
  }

  template <bool Weights, bool Rows, class P>
  __device__ __forceinline__ void fill_ring(const P& problem) {
    ahead_ = first_cursor(problem);
    if constexpr (Weights && C.has_stream) aim_at_tile(problem);
#pragma unroll 1
    for (int stage = 0; stage < C.stages - 1; ++stage) load_next<Weights, Rows>(problem, stage);
  }

  template <class P>
  __device__ __forceinline__ void start_one(const P& problem) {
    own_column_ = kept(slab() * P::slab_columns + lane() / 4);
    if constexpr (is_held && !starts_early) load_held(problem);
    fill_ring<true, streams_left && !starts_early>(problem);
    if constexpr (C.uses_wgmma) left_ring_.open();
  }

  template <class P>
  __device__ __forceinline__ void finish_one(const P& problem) {
    if constexpr (is_held) {
      if constexpr (starts_early) load_held(problem);
      if constexpr (!C.has_prologue) vector_wait<starts_early ? 0 : C.stages - 1>();
      __syncthreads();
    } else if constexpr (C.uses_wgmma) {
      left_ahead_ = first_cursor(problem);
#pragma unroll 1
      for (int stage = 0; stage < C.stages - 1; ++stage) load_arranged(problem);
    } else if constexpr (starts_early) {
      fill_ring<false, true>(problem);
    }
    int stage = 0;
#pragma unroll 1
    for (Cursor at = first_cursor(problem); at.unit < units(problem);
         at = cursor_at(problem, at.unit + problem.extents.blocks)) {
      Epilogue<P> epilogue(problem, at);
      Sums sums = {};
#pragma unroll 1
      for (; at.round <= at.last_round; ++at.round) {
        vector_wait<C.stages - 2>();
        if constexpr (C.uses_wgmma)
          step_in_warpgroup(problem, at, stage, sums);
        else
          step_in_warp(problem, at, stage, sums);
        stage = stage == C.stages - 1 ? 0 : stage + 1;
      }
      epilogue.run(sums);
      if (has_one_tile(problem)) break;
    }
  }

  // Into the stage of the step before.
  template <class P>
  __device__ __forceinline__ void refill(const P& problem, int stage) {
    load_next<true, streams_left>(problem, (stage == 0 ? C.stages : stage) - 1);
  }

  template <class P>
  __device__ __forceinline__ void step_in_warp(const P& problem, const Cursor& at, int stage, Sums& sums) {
    is_held || C.across == 1 ? __syncwarp() : __syncthreads();
    refill(problem, stage);
    if (!exists(problem, weight<P>(at, 0, 0))) return;
    Runs runs = {};
    read_runs<P>(stage * slot_bytes, runs);
    decode(problem, at, runs, allows_shortcut(problem, at, runs), [&](const Pairs<C>& pairs) {
      multiply_in_warp<typename P::Type>(pairs, left_step(at, stage), sums);
    });
  }

  template <class P>
  __device__ __forceinline__ void load_arranged(const P& problem) {
    if (uniform(warp()) != 0 || is_at_end(problem, left_ahead_)) return;
    left_ring_.load(problem.left + arranged_offset<C>(problem.extents, left_ahead_.batch, left_ahead_.round));
    advance(problem, left_ahead_);
  }

  // A step waits for all of its products: ptxas 13.0 may move the epilogue above a wait that follows the
  // loop.
  template <class P>
  __device__ __forceinline__ void step_in_warpgroup(const P& problem, const Cursor& at, int stage,
                                                    Sums& sums) {
    constexpr int pieces = run_vectors / WgmmaPiece<C>::vectors;
    __syncwarp();
    refill(problem, stage);
    Runs runs = {};
    read_runs<P>(stage * slot_bytes, runs);
    const bool takes_shortcut = allows_shortcut(problem, at, runs);
    const SharedAddress left = left_ring_.await_step();
    pin(sums);
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      WgmmaPiece<C> piece{i * WgmmaPiece<C>::vectors};
      decode(problem, at, runs, takes_shortcut, [&](const Pairs<C>& pairs) { piece.take(pairs); });
      piece.template start_products<typename P::Type>(left, sums);
      i + 1 < pieces ? wgmma_wait<1>() : wgmma_wait<0>(sums);  // Frees the registers of the piece before.
      if (i + 1 == pieces / 2) load_arranged(problem);  // By now, most warps have left the step before.
    }
    left_ring_.release_step();
  }

  template <class P>
  __device__ __forceinline__ void read_runs(u32 slot, Runs& runs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < C.words; ++i)
        runs[half].words[i] = load_shared(own_words_ + slot + 128 * half + i * word_pitch);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < (C.has_stream ? 2 : 0); ++i) {
        u32* vector = runs[half].stream + 4 * i;
        if constexpr (P::is_k_major)
          load_shared(vector, SharedAddress(own_stream_.bits ^ 16 * i) + slot + 1024 * half);
        else
          load_matrices_transposed(
              vector, in_ring(slot + transposed_offset((4 * i + lane() / 8) * 2 + half, lane() % 8)));
      }
    }
  }

  // For the whole warp.
  template <class P>
  __device__ __forceinline__ bool allows_shortcut(const P& problem, const Cursor& at,
                                                  const Runs& runs) const {
    if constexpr (P::has_shortcut) {
      const auto allows = [&](int half) {
        const Element first = own_run<P>(at, half);
        return !has_run(problem, first) || problem.allows_shortcut(first, runs[half]);
      };
      return __all_sync(~0u, allows(0) & allows(1));
    }
    return false;
  }

  // Calls `use(pairs)` inside the branch, where it can take each pair as soon as that is made.
  template <class P, class Use>
  __device__ __forceinline__ void decode(const P& problem, const Cursor& at, const Runs& runs,
                                         bool takes_shortcut, Use use) const {
    if (P::has_shortcut && takes_shortcut)
      decode_by<true>(problem, at, runs, use);
    else
      decode_by<false>(problem, at, runs, use);
  }

  template <bool Shortcut, class P, class Use>
  __device__ __forceinline__ void decode_by(const P& problem, const Cursor& at, const Runs& runs,
                                            Use use) const {
    Pairs<C> pairs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (P::is_decoded) {
        if (const Element first = own_run<P>(at, half); has_run(problem, first)) {
          problem.decode(first, runs[half], pairs[half], Shortcut);
          continue;
        }
      }
#pragma unroll
      for (int i = 0; i < C.run / 2; ++i) pairs[half][i] = P::is_decoded ? 0 : runs[half].stream[i % 8];
    }
    use(pairs);
  }

  template <class T>
  __device__ __forceinline__ static void multiply_in_warp(const Pairs<C>& pairs, SharedAddress step,
                                                          Sums& sums) {
#pragma unroll
    for (int vector = 0; vector < run_vectors; ++vector) {
#pragma unroll
      for (int band = 0; band < bands; ++band) {
        const u32 row = min(8 * band + lane() / 4, C.rows - 1);
        u32 left[4];
        load_shared(left, step + Left::offset(row, lane() % 4 * run_vectors + vector));
#pragma unroll
        for (int i = 4 * vector; i < 4 * vector + 4; i += 2) {
          const u32 weights[4] = {pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]};
          mma<T>(sums + 4 * band, weights, left + i % 4);
        }
      }
    }
  }

  // Of one tile. A warp that has had all of K finishes its own sums. Otherwise they meet in shared memory,
  // and the threads take the results in turns. Operands are loaded for several turns at once, and for the
  // first of them before the products.
  template <class P>
  class Epilogue {
    using Fetched = typename P::Fetched;
    static constexpr int columns = C.across * P::slab_columns;
    static constexpr int turns =
        along == 1 ? 4 * bands / P::parts : (C.rows * columns + threads - 1) / threads;
    static constexpr int turns_at_once = sizeof(Fetched) < 16 ? 32 / (sizeof(Fetched) + 3 & ~3) : 2;

   public:
    __device__ __forceinline__ Epilogue(const P& problem, const Cursor& tile)
        : problem_(problem), tile_(tile) {
      fetch(0);
    }

    __device__ __forceinline__ void run(const Sums& sums) {
      if constexpr (along > 1) share(sums);
#pragma unroll
      for (int first = 0; first < turns; first += turns_at_once) {
        if (first > 0) fetch(first);
        for_each_point(first, [&](int turn, const Point& at) {
          float totals[P::parts];
#pragma unroll
          for (int part = 0; part < P::parts; ++part)
            totals[part] = along == 1 ? sums[own_sum(turn) + 2 * part] : total(at, part);
          problem_.apply(at, totals, fetched_[turn - first]);
        });
      }
    }

   private:
    __device__ static constexpr int own_sum(int turn) {
      return P::parts == 1 ? turn : turn / 2 * 4 + turn % 2;
    }
    __device__ __forceinline__ static u32 row_of_sum(int i) { return fragment_column(i) + lane() % 4 * 2; }
    __device__ __forceinline__ static u32 weight_row_of_sum(int i) { return fragment_row(i) + lane() / 4; }

    __device__ __forceinline__ void fetch(int first) {
      for_each_point(first, [&](int turn, const Point& at) { fetched_[turn - first] = problem_.fetch(at); });
    }

    __device__ __forceinline__ static void share(const Sums& sums) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4 * bands; ++i) {
        if (row_of_sum(i) < C.rows)
          store_shared(sum_place(warp(), row_of_sum(i), weight_row_of_sum(i)), __float_as_uint(sums[i]));
      }
      __syncthreads();
    }

    __device__ __forceinline__ float total(const Point& at, int part) const {
      const u32 column = at.column - tile_.first_column;
      float total = 0;
#pragma unroll
      for (int k = 0; k < along; ++k) {
        const float sum = __uint_as_float(load_shared(
            sum_place(k * C.across + column / P::slab_columns, at.row, 8 * part + column % P::slab_columns)));
        total = k == 0 ? sum : total + sum;
      }
      return total;
    }

    template <class Visit>
    __device__ __forceinline__ void for_each_point(int first, Visit visit) const {
#pragma unroll
      for (int turn = first; turn < first + turns_at_once && turn < turns; ++turn) {
        const u32 which = turn * threads + threadIdx.x;
        const u32 row = along == 1 ? row_of_sum(own_sum(turn)) : which / columns,
                  column = along == 1 ? slab() * P::slab_columns + weight_row_of_sum(own_sum(turn))
                                      : which % columns;
        const Point at{tile_.batch, tile_.split, int(row), int(tile_.first_column + column)};
        if (at.row < problem_.extents.rows && has_column(problem_, at.column)) visit(turn, at);
      }
    }

    const P& problem_;
    const Cursor tile_;
    Fetched fetched_[turns_at_once] = {};
  };

  Cursor ahead_ = {};          // The next step to load,
  const u8* sources_[4] = {};  // and this thread's vectors of it.

  LeftRing<C> left_ring_{shared(0), shared(sums_start)};  // For wgmma,
  Cursor left_ahead_ = {};                                // with the next step to load into it.

  u32 own_column_ = 0;                                        // Of a tile.
  const u32 own_run_ = kept(place_along() * 4 + lane() % 4);  // Of a round.
  const SharedAddress copy_target_{kept(in_ring(k_major_offset(lane() / 8, lane() % 8)).bits)};
  const SharedAddress own_stream_{kept(in_ring(k_major_offset(lane() / 4, lane() % 4 * 2)).bits)};
  const SharedAddress own_words_{kept(in_ring(stream_bytes + lane() * 4).bits)};
};

}  // namespace ww::gemm::skinny
