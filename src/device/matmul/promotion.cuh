// The tensor cores add FP8 products with about 14 bits. So the sums of each step, which has 128 of K, start
// at zero and are then added to float32 ones. Scales that change along K ride on that addition.
#pragma once

#include "matmul/problem.cuh"
#include "mma.cuh"

namespace ww::gemm {

// Of one step. Make it before the step's products, so that the scales arrive during them.
template <Config C, class Problem, class P>
class Promotion {
  static constexpr Summing summing = P::form.summing;
  using Sums = float[C.slabs()][C.columns / 2];

 public:
  // `first_row` is the warp's, in a tile.
  __device__ __forceinline__ Promotion(const Problem& problem, const P& pass, const Tile& tile, int first_row,
                                       int step)
      : problem_(problem), pass_(pass), tile_(tile), step_(step) {
    if constexpr (summing != Summing::Promoted) {
#pragma unroll
      for (int i = 0; i < 2 * C.slabs(); ++i) {
        const int row = problem.first_row(tile) + first_row + i / 2 * 64 + i % 2 * 8 + lane() / 4;
        of_rows_[i] = row < problem.extents.rows ? pass.scales.left(Element{tile.batch, 0, row, step}) : 0;
      }
    }
    if constexpr (summing == Summing::ScaledByPart) {
#pragma unroll
      for (int part = 0; part < Problem::parts; ++part) of_parts_[part] = right_scale(part, 0);
    }
  }

  __device__ __forceinline__ void add(Sums& sums, const Sums& of_step) const {
#pragma unroll
    for (int i = 0; i < C.columns / 2; ++i) {
#pragma unroll
      for (int slab = 0; slab < C.slabs(); ++slab) {
        if constexpr (summing == Summing::Promoted)
          sums[slab][i] += of_step[slab][i];
        else
          sums[slab][i] = fmaf(of_step[slab][i], of_rows_[2 * slab + i / 2 % 2] * scale_at(i), sums[slab][i]);
      }
    }
  }

 private:
  __device__ __forceinline__ float right_scale(int part, int in_part) const {
    const int column = min(tile_.column * Problem::part_columns + in_part, problem_.extents.columns - 1);
    return pass_.scales.right(Element{tile_.batch, part, column, step_});
  }

  __device__ __forceinline__ float scale_at(int i) const {
    const int part = fragment_column(i) / Problem::part_columns;
    if constexpr (summing == Summing::ScaledByPart) return of_parts_[part];
    return right_scale(part, fragment_column(i) % Problem::part_columns + lane() % 4 * 2);
  }

  const Problem& problem_;
  const P& pass_;
  const Tile& tile_;
  const int step_;
  float of_rows_[2 * C.slabs()], of_parts_[Problem::parts];
};

}  // namespace ww::gemm
