// Which weights dropout keeps. That depends on the seed and the position alone, so every kernel and every
// tiling agree.
#pragma once

#include "attention/scores.cuh"
#include "philox.cuh"

namespace ww::attention {

// One draw gives 16 bits to each of the eight weights that a lane holds of 16 queries by 16 keys. They are
// compared with a threshold as float16, for which there are instructions that take a pair.
template <Config C>
class Dropout {
 public:
  __device__ __forceinline__ explicit Dropout(const Problem& problem)
      : seed_(C.has_dropout() ? __ldg(problem.seed) : 0), heads_(problem.heads) {}

  template <int Pairs>
  __device__ __forceinline__ void zero_dropped(u32 (&weights)[Pairs], const Patch& patch) const {
    for_each_pair<Pairs>(patch, [&](int j, u32 bits) {
      u32 kept;
      if constexpr (keeps_nans)
        asm("set.geu.u32.f16x2 %0, %1, %2;" : "=r"(kept) : "r"(bits), "r"(thresholds));
      else
        asm("set.ge.u32.f16x2 %0, %1, %2;" : "=r"(kept) : "r"(bits), "r"(thresholds));
      weights[j] &= kept;
    });
  }

  // For the backward pass, which needs the dropped weights too, and has no registers for marks.
  template <int Count>
  __device__ __forceinline__ void negate_dropped(float (&weights)[Count], const Patch& patch) const {
    for_each_pair<Count / 2>(patch, [&](int j, u32 bits) {
      float &low = weights[2 * j], &high = weights[2 * j + 1];
      asm("{ .reg .pred p, q; .reg .f32 a, b; setp.%6.f16x2 p|q, %4, %5; mov.f32 a, %2; mov.f32 b, %3;"
          " @p neg.f32 a, a; @q neg.f32 b, b; mov.f32 %0, a; mov.f32 %1, b; }"
          : "=f"(low), "=f"(high)
          : "f"(low), "f"(high), "r"(bits), "r"(thresholds), "C"(keeps_nans ? less : less_or_nan));
    });
  }

 private:
  static constexpr int rounds = 7;
  static constexpr char less[] = "lt", less_or_nan[] = "ltu";

  // Of the 65536 patterns of a float16, from the lowest up, as many lie below the threshold as are dropped.
  static constexpr int negatives = 0x7c00, zeros = 2, nans = 2046, minus_infinity = 0xfc00;
  static constexpr bool keeps_nans = C.dropped_of_65536 <= negatives;
  static constexpr int below = C.dropped_of_65536 - (keeps_nans ? 0 : nans);
  static constexpr u32 thresholds =
      0x10001u * (below <= negatives ? minus_infinity - below : below - negatives - zeros + 1);

  // The seed is part of the counter, so that the keys of Philox's rounds are constants. The positions go
  // where the first rounds need them least.
  template <int Pairs, class Use>
  __device__ __forceinline__ void for_each_pair(const Patch& patch, Use use) const {
#pragma unroll
    for (int n = 0; C.has_dropout() && n < Pairs / 4; ++n) {
      const u32 rows = u32(patch.first_row) / 16, columns = u32(patch.first_column) / 16 + n;
      const RandomWords drawn = philox<rounds>(0, u32(seed_) ^ (patch.batch * heads_ + patch.head),
                                               C.rows_are_keys ? rows : columns, u32(seed_ >> 32),
                                               (C.rows_are_keys ? columns : rows) * 32 + lane());
#pragma unroll
      for (int j = 0; j < 4; ++j)
        use(4 * n + j, C.rows_are_keys ? transpose_matrix(drawn.word[j % 2 * 2 + j / 2]) : drawn.word[j]);
    }
  }

  u64 seed_;
  int heads_;
};

}  // namespace ww::attention
