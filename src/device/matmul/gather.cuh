// TMA moves boxes, so an operand whose rows are looked up comes by cp.async, from two warps beside the
// producer.
#pragma once

#include "matmul/problem.cuh"
#include "shared_tile.cuh"

namespace ww::gemm {

inline constexpr int gathering_threads = 64;

// A thread's part for one tile. A team of eight threads copies a line of a stage, and the teams take the
// lines in turn.
template <Config C, class Problem>
class Gather {
  using P = typename Problem::FirstPass;
  static constexpr bool is_of_left = P::form.gathered == Gathered::Left,
                        cuts_rows = Problem::cut == Cut::Rows;
  static constexpr int extent = is_of_left ? C.rows : C.columns, size = sizeof(typename P::Type);

  // A stage has 128 bytes of K for each row of the tile, or else the tile's extent for each of 64 along K.
  static constexpr int rows = cuts_rows ? extent : 64, panels = extent / rows;
  static constexpr int teams = gathering_threads / 8;

 public:
  __device__ __forceinline__ Gather(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {}

  // Comes before each step. Where the groups cut K, each thread of a team looks up one of the next eight
  // steps.
  __device__ __forceinline__ void look_up(int step) {
    if (cuts_rows ? step > 0 : step % 8 > 0) return;
    const int first =
        cuts_rows ? problem_.first_row(tile_) : problem_.first_k(problem_.first, tile_, step + seat());
#pragma unroll
    for (int i = 0; i < rows / teams; ++i) {
      const int position = first + team() + teams * i;
      numbers_[i] = position < tile_.end ? problem_.groups.row_at(position) : absent;
    }
  }

  // What lies after the end of a row becomes zero. Lines after the end of the group hold anything.
  __device__ __forceinline__ void start_copies(int step, SharedAddress stage) const {
    const auto& [batches, all_rows, all_columns, splits, band] = problem_.extents;
    const int length = cuts_rows ? problem_.first.depth : is_of_left ? all_rows : all_columns;
    const int corner = cuts_rows ? step * P::step_depth : (is_of_left ? tile_.row : tile_.column) * extent;
    const int first = corner + seat() * (16 / size);
    const SharedAddress target =
        SharedTile<rows>{stage + (is_of_left ? 0 : C.rows * 128)}.at(team(), 8 * seat());
    const auto copy_lines = [&](auto copy) {
      const u8* in_first_row = address(0, first);
      asm volatile("" : "+l"(in_first_row));  // So that each line's address takes one instruction.
      const i64 pitch = address(1, 0) - address(0, 0);
#pragma unroll
      for (int i = 0; i < rows / teams; ++i) {
        const int number = cuts_rows ? numbers_[i] : __shfl_sync(~0u, numbers_[i], step, 8);
        if (skips_absent && number == absent) continue;
#pragma unroll
        for (int panel = 0; panel < panels; ++panel)
          copy(target + (panel * rows + teams * i) * 128, in_first_row + u32(number) * pitch + 128 * panel,
               panel);
      }
    };
    constexpr int span = 128 / size * panels;
    const bool never_ends_inside = length % (cuts_rows ? span : span * C.cluster) == 0;
    if (never_ends_inside || corner + span <= length) {
      copy_lines([](SharedAddress place, const u8* source, int) { vector_load_async(place, source); });
    } else {
      copy_lines([&](SharedAddress place, const u8* source, int panel) {
        vector_load_async(place, source, min(max(length - first - 128 / size * panel, 0), 16 / size) * size);
      });
    }
  }

 private:
  // Short tiles are mostly empty, and all blocks would queue for the row that fills them. In the others, to
  // skip lines costs more than to copy any row.
  static constexpr bool skips_absent = cuts_rows && C.rows == 64;
  static constexpr int absent = skips_absent ? -1 : 0;

  __device__ __forceinline__ static int team() { return threadIdx.x % gathering_threads / 8; }
  __device__ __forceinline__ static int seat() { return threadIdx.x % 8; }

  __device__ __forceinline__ const u8* address(int row, int along) const {
    const Element at = {0, 0, cuts_rows ? row : along, cuts_rows ? along : row};
    if constexpr (is_of_left)
      return reinterpret_cast<const u8*>(problem_.first.left(at));
    else
      return reinterpret_cast<const u8*>(problem_.first.right(at));
  }

  const Problem& problem_;
  const Tile& tile_;
  int numbers_[rows / teams] = {};
};

}  // namespace ww::gemm
