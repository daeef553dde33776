// The GEMM of sm_90a. One block on each multiprocessor walks over tiles. Its producer warp streams 128 bytes
// of K at a time through a ring of stages with TMA, ahead into the next tile, and two consumer warpgroups
// multiply. If an operand is gathered, two more warps copy it, and a third relays their arrivals.
#pragma once

#include "matmul/dealer.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/gather.cuh"
#include "matmul/prologue.cuh"
#include "matmul/promotion.cuh"
#include "shared_memory.cuh"
#include "tensor_copy.cuh"
#include "warp_specialisation.cuh"
#include "wgmma_of_bytes.cuh"

namespace ww::gemm {

// What a Pass's `left` and `right` are given here: a box to load, from this element on, for so many blocks.
template <int Blocks>
struct Box : Element {
  SharedAddress target;
  Barrier full;
  u16 receivers = (1 << Blocks) - 1;

  template <class... Coordinates>
  __device__ __forceinline__ void load(const TensorMap& map, Coordinates... coordinates) const {
    if constexpr (Blocks == 1)
      tensor_load(target, map, full, int(coordinates)...);
    else
      tensor_multicast(target, map, full, receivers, int(coordinates)...);
  }
};

template <Config C>
class WgmmaGemm {
  using Stages = Ring<C.stages, C.stage_bytes(), C.cluster>;
  static constexpr bool takes_turns = C.schedule == Schedule::PingPong,
                        defers = C.schedule == Schedule::Deferred;
  static constexpr int staging_start = Stages::bytes, barriers_start = staging_start + 8 * C.staging_bytes;
  static constexpr int dealer_start = barriers_start + Stages::barrier_bytes + 16 + 8 * C.stages;

 public:
  static constexpr int shared_bytes = dealer_start + (C.deals ? Dealer<C.cluster>::bytes : 0);

  template <class... Problems>
  __device__ __forceinline__ static void run(const Problems&... problems) {
    constexpr bool gathers = (Problems::gathers || ...);
    constexpr bool computes = (Problems::FirstPass::form.computes_left || ...);
    static_assert(!(gathers || computes) || sizeof...(Problems) == 1);
    WgmmaGemm block(dynamic_shared_memory(), gathers, computes);
    constexpr int producer_warps = gathers ? 4 : computes ? 8 : 1;
    specialise_warps<2, producer_warps>(
        [&] {
          if constexpr (gathers) {
            const int warp = uniform(threadIdx.x % 128 / 32);
            if (warp == 1) return block.relay(problems...);
            if (warp > 1) return block.gather(problems...);
          }
          (block.produce(problems), ...);
          block.ring_.outlive_peers();
        },
        [&](int warp) { (block.consume(problems, warp), ...); });
  }

 private:
  __device__ __forceinline__ WgmmaGemm(SharedAddress memory, bool gathers, bool computes)
      : ring_(memory, memory + barriers_start),
        turns_(memory + barriers_start + Stages::barrier_bytes),
        dealer_(memory + dealer_start) {
    if (C.deals && threadIdx.x == 0) dealer_.initialise();
    if (takes_turns && threadIdx.x == 0) barrier_init(turn_of(0), 4), barrier_init(turn_of(1), 4);
    if (gathers && threadIdx.x == 0) {
#pragma unroll
      for (int stage = 0; stage < C.stages; ++stage) barrier_init(landed(stage), gathering_threads);
    }
    ring_.initialise(4 * C.groups_on_tile(), gathers ? 2 : computes ? 1 + 4 : 1);
  }

  __device__ __forceinline__ Barrier turn_of(int group) const { return Barrier(turns_ + 8 * group); }
  __device__ __forceinline__ Barrier landed(int stage) const { return Barrier(turns_ + 16 + 8 * stage); }

  template <class Problem, class Visit>
  __device__ __forceinline__ void for_each_tile(const Problem& problem, Visit visit) {
    if constexpr (C.deals)
      problem.for_each_tile(unit_, [&] { return dealer_.next(); }, visit);
    else
      problem.for_each_tile(unit_, visit);
  }

  template <class Problem>
  __device__ __forceinline__ void gather(const Problem& problem) {
    for_each_tile(problem, [&](const Tile& tile) {
      Gather<C, Problem> rows(problem, tile);
      const int steps = problem.steps(problem.first, tile).count;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        rows.look_up(step);
        ring_.contribute(landed(ring_.stage()), [&](SharedAddress stage) { rows.start_copies(step, stage); });
      }
    });
    vector_commit(), vector_wait();
  }

  template <class Problem>
  __device__ __forceinline__ void relay(const Problem& problem) {
    for_each_tile(problem, [&](const Tile& tile) {
#pragma unroll 1
      for (int left = problem.steps(problem.first, tile).count; left > 0; --left)
        ring_.relay(landed(ring_.stage()));
    });
  }

  template <class Problem>
  __device__ __forceinline__ void produce(const Problem& problem) {
    for_each_tile(problem, [&](const Tile& tile) {
      load(problem, problem.first, tile);
      if constexpr (Problem::has_second_pass) load(problem, problem.second, tile);
    });
  }

  template <class Problem, class P>
  __device__ __forceinline__ void load(const Problem& problem, const P& pass, const Tile& tile) {
    constexpr bool loads_left = P::form.gathered != Gathered::Left && !P::form.computes_left,
                   loads_right = P::form.gathered != Gathered::Right;
    const Steps steps = problem.steps(pass, tile);
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; ++step) {
      if constexpr (P::form.computes_left) {
        const u32 warp = uniform(threadIdx.x / 32), first_warp = 8 + turns_seen_++ % 2 * 4;
        if (warp - first_warp < 4) compute_left<C>(pass, tile, step, ring_);
        if (warp != first_warp) {
          ring_.advance();
          continue;
        }
      }
      const bool draws = C.deals && step == steps.first + max(steps.count - 2, 0);
      [[maybe_unused]] const u32 drawn = draws ? dealer_.draw(problem.groups.dealt) : 0;
      ring_.fill((loads_left * C.rows + loads_right * C.columns) * 128, [&](SharedAddress stage,
                                                                            Barrier full) {
        const int k = problem.first_k(pass, tile, step);
        if constexpr (loads_left) {
#pragma unroll
          for (int row = 0; row < C.rows; row += P::form.left_is_k_major ? C.rows : 64)
            pass.left(Box<1>{{tile.batch, 0, problem.first_row(tile) + row, k}, stage + row * 128, full});
        }
        if constexpr (loads_right) {
          const u32 rank = blockIdx.x % C.cluster;
          const auto load_share = [&](u32 share, u16 receivers) {
            load_right<Problem::part_columns>(pass, tile, k, stage + C.rows * 128, full, share, receivers);
          };
          load_share(rank, tile.is_alone ? 1 << rank : (1 << C.cluster) - 1);
          if (tile.is_alone) load_share(1 - rank, 1 << rank);
        }
      });
      if (draws) dealer_.post(drawn);
    }
  }

  // Each block of a cluster loads a share of the rows of shared memory: of the columns, or else of K.
  template <int PartColumns, class P>
  __device__ __forceinline__ static void load_right(const P& pass, const Tile& tile, int k,
                                                    SharedAddress target, Barrier full, u32 share,
                                                    u16 receivers) {
    constexpr bool is_k_major = P::form.right_is_k_major;
    constexpr int own_columns = is_k_major ? C.columns / C.cluster : C.columns;
    const u32 first_column = is_k_major ? share * own_columns : 0;
    const u32 skipped_k = is_k_major ? 0 : share * (P::step_depth / C.cluster);
#pragma unroll
    for (int own = 0; own < own_columns; own += P::form.box_columns) {
      const u32 column = first_column + own;
      const Element corner = {tile.batch, int(column / PartColumns),
                              int(tile.column * PartColumns + column % PartColumns), int(k + skipped_k)};
      pass.right(Box<C.cluster>{corner, target + (column + skipped_k) * 128, full, receivers});
    }
  }

  template <class Problem>
  __device__ __forceinline__ void consume(const Problem& problem, int warp) {
    const int group = warp / 4, group_row = takes_turns ? 0 : group * (C.rows / 2);
    const int first_row = group_row + warp % 4 * 16;
    Epilogue<C, Problem> epilogue(problem, shared_memory<u8>(staging_start + warp * C.staging_bytes),
                                  first_row);
    bool owes_epilogue = false;
    const auto settle = [&] {
      if (owes_epilogue) epilogue.run();
      owes_epilogue = false;
    };

    // `between(step)` comes before each step but the first, and `after` once the last has started.
    const auto multiply = [&]<class P>(const P& pass, Held<C, P>& held, const Tile& tile, auto between,
                                       auto after) {
      HeldBias<C, P> bias;
      HeldScales<C, Problem, P> scales;
      typename P::Sum sums[C.slabs()][C.columns / 2];
      const Steps steps = problem.steps(pass, tile);
      if constexpr (P::form.summing == Summing::Plain) {
        const auto start = [&](int step, bool add) {
          clear_neighbours(problem, pass, tile, step, group);
          return start_step<P>(sums, group_row, add);
        };
        Barrier in_use = start(0, false);
        bias.load(problem, pass, tile, first_row);
#pragma unroll 1
        for (int step = 1; step < steps.count; ++step) {
          between(step);
          const Barrier next = start(step, true);
          wgmma_wait<1>();
          Stages::release(in_use);
          in_use = next;
        }
        after();
        scales.load(problem, pass, tile, first_row);
        wgmma_wait<0>();
#pragma unroll
        for (auto& slab : sums) pin(slab);
        Stages::release(in_use);
      } else {
        // The first step's sums need no promotion, and so leave registers for the last tile's epilogue.
        if constexpr (defers) {
          clear_neighbours(problem, pass, tile, 0, group);
          const Barrier in_use = start_step<P>(sums, group_row, false);
          settle();
          wgmma_wait<0>();
#pragma unroll
          for (auto& slab : sums) pin(slab);
          Stages::release(in_use);
        } else {
          memset(sums, 0, sizeof sums);
        }
        bias.load(problem, pass, tile, first_row);
        constexpr bool scales_steps = P::form.summing == Summing::Scaled;
        scales.load(problem, pass, tile, first_row, scales_steps ? steps.first : 0);
#pragma unroll 1
        for (int step = defers; step < steps.count; ++step) {
          clear_neighbours(problem, pass, tile, step, group);
          const HeldScales<C, Problem, P> of_step = scales;
          promote_step<P>(sums, of_step, group_row, [&] {
            const int next = steps.first + min(step + 1, steps.count - 1);
            if (scales_steps) scales.load(problem, pass, tile, first_row, next);
          });
        }
        after();
      }
      scales.finish(sums);
      held.take(sums, bias);
    };
    const auto deferred_piece = [&](int step) {
      if constexpr (defers) {
        if (owes_epilogue && step <= epilogue.pieces) epilogue.run_piece(step - 1);
      }
    };
    const auto end_turn = [&] {
      if (takes_turns && elected()) barrier_arrive(turn_of(1 - group));
    };

    for_each_tile(problem, [&](const Tile& tile) {
      if (takes_turns && !await_turn(problem, tile, group)) return;
      if constexpr (Problem::cut != Cut::Nowhere && !takes_turns) {
        // A group may leave this warpgroup no rows, or too few steps for the pieces that it owes.
        const int steps = problem.steps(problem.first, tile).count;
        const bool is_idle = Problem::cut == Cut::Rows && problem.first_row(tile) + group_row >= tile.end;
        constexpr bool spreads = defers && Problem::FirstPass::form.summing == Summing::Plain;
        if (spreads && (is_idle || steps <= epilogue.pieces)) settle();
        if (is_idle) return ring_.skip(steps);
      }
      if constexpr (Problem::has_second_pass) {
        multiply(problem.first, epilogue.first, tile, [](int) {}, [] {});
        multiply(problem.second, epilogue.second, tile, [](int) {}, end_turn);
      } else {
        multiply(problem.first, epilogue.first, tile, deferred_piece, end_turn);
      }
      epilogue.begin(tile);
      owes_epilogue = defers;
      if constexpr (!defers) epilogue.run();
    });
    settle();
  }

  // False if the tile is the other warpgroup's. Taking turns also keeps one from waiting two phases ahead of
  // the ring.
  template <class Problem>
  __device__ __forceinline__ bool await_turn(const Problem& problem, const Tile& tile, int group) {
    const u32 turn = turns_seen_++;
    if (turn % 2 == group) {
      barrier_wait(turn_of(group), (turn + 1) / 2 % 2 ^ 1);
      return true;
    }
    ring_.pass_over(problem.steps(problem.first, tile).count);
    if constexpr (Problem::has_second_pass) ring_.pass_over(problem.steps(problem.second, tile).count);
    return false;
  }

  // Zeroes what the next stage holds of other groups, if they cut K. A stage of 16-bit floats is then panels
  // of 64 lines of K, and one of FP8 has K along its lines.
  template <class Problem, class P>
  __device__ __forceinline__ void clear_neighbours(const Problem& problem, const P& pass, const Tile& tile,
                                                   int step, int group) const {
    const int first_k = problem.first_k(pass, tile, step);
    const int begin = is_narrow<typename P::Type> ? 0 : tile.begin - first_k, end = tile.end - first_k;
    if (Problem::cut != Cut::Depth || (begin <= 0 && end >= P::step_depth)) return;
    constexpr int threads = 128 * C.groups_on_tile();
    constexpr int in_vector = P::form.left_is_k_major ? 16 : 1;  // Of K.
    ring_.wait();
#pragma unroll 1
    for (u32 vector = threadIdx.x % threads; vector < C.stage_bytes() / 16; vector += threads) {
      const int k = P::form.left_is_k_major ? (vector ^ vector / 8) % 8 * 16 : vector / 8 % 64;
      if (k + in_vector <= begin || k >= end) {
        store_shared(ring_.buffer() + 16 * vector, 0, 0, 0, 0);
      } else if (k < begin || k + in_vector > end) {
#pragma unroll 1
        for (int i = 0; i < in_vector; ++i) {
          if (k + i < begin || k + i >= end) *shared_memory<u8>(ring_.offset() + 16 * vector + i) = 0;
        }
      }
    }
    proxy_fence();
    asm volatile("bar.sync %0, %1;" ::"r"(takes_turns ? 1 + group : 1), "n"(threads) : "memory");
  }

  // The warpgroup's operands in the next stage.
  template <int Rows>
  __device__ __forceinline__ auto left_in_stage(int group_row) const {
    return MatrixDescriptor(SharedTile<Rows>{ring_.start() + group_row * 128})
        .after_chunks(ring_.offset() / 16);
  }
  template <int Rows>
  __device__ __forceinline__ auto right_in_stage() const {
    return MatrixDescriptor(SharedTile<Rows>{ring_.start() + C.rows * 128}).after_chunks(ring_.offset() / 16);
  }

  // Adds the products of the next stage, in portions, so that a step's own sums need few registers. While one
  // warpgroup adds, the tensor cores serve the other. `meanwhile()` runs during the first portion.
  template <class P, class Scales, class Meanwhile>
  __device__ __forceinline__ void promote_step(float (&sums)[C.slabs()][C.columns / 2], const Scales& scales,
                                               int group_row, Meanwhile meanwhile) {
    constexpr int width = C.promoted_columns(), across = C.columns / width, portions = C.slabs() * across;
    const auto a = left_in_stage<C.rows>(group_row);
    const auto b = right_in_stage<C.columns>();
    ring_.wait();
#pragma unroll
    for (int portion = 0; portion < portions; ++portion) {
      const int slab = portion / across, column = portion % across * width;
      float of_step[width / 2];
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        WgmmaOfBytes<width>::template start<typename P::Type, typename P::RightType>(
            of_step, a.from(64 * slab, k).bits(), b.from(column, k).bits(), k > 0);
      }
      wgmma_commit();
      if (portion == 0) meanwhile();
      wgmma_wait<0>(of_step);
      if (portion == portions - 1) ring_.release();
      scales.promote(sums, of_step, slab, column);
      pin(sums[slab]);
    }
  }

  // Starts the products of the next stage as one group, and returns the barrier that releases that stage.
  template <class P>
  __device__ __forceinline__ Barrier start_step(typename P::Sum (&sums)[C.slabs()][C.columns / 2],
                                                int group_row, bool add) {
    constexpr Major left = P::form.left_is_k_major ? Major::K : Major::MN;
    constexpr Major right = P::form.right_is_k_major ? Major::K : Major::MN;
    const auto a = left_in_stage<(left == Major::K ? C.rows : 64)>(group_row);
    const auto b = right_in_stage<(right == Major::K ? C.columns : 64)>();
    ring_.wait();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 64; k += 16) {
#pragma unroll
      for (int slab = 0; slab < C.slabs(); ++slab) {
        if constexpr (is_narrow<typename P::Type>) {
          // ptxas takes no instruction that needs more registers than a thread starts with.
          constexpr int width = P::form.computes_left && C.columns > 192 ? C.columns / 2 : C.columns;
#pragma unroll
          for (int column = 0; column < C.columns; column += width) {
            wgmma<typename P::Type, left, right>(
                reinterpret_cast<float (&)[width / 2]>(sums[slab][column / 2]),
                left == Major::K ? a.from(64 * slab, k) : a.from(k, 64 * slab),
                right == Major::K ? b.from(column, k) : b.from(k, column), add || k > 0);
          }
        } else {
          WgmmaOfBytes<C.columns>::template start<typename P::Type, typename P::RightType>(
              sums[slab], a.from(64 * slab, k).bits(), b.from(0, k).bits(), add || k > 0);
        }
      }
    }
    wgmma_commit();
    const Barrier empty = ring_.empty();
    ring_.advance();
    return empty;
  }

  Stages ring_;
  const SharedAddress turns_;
  Dealer<C.cluster> dealer_;
  u32 unit_ = blockIdx.x / C.cluster;
  u32 turns_seen_ = 0;  // Tiles, of consumers in ping-pong. Steps, of warpgroups that compute an operand.
};

}  // namespace ww::gemm
