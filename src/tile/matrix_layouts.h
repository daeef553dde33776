// The layouts of the fragments that the tensor cores work on. device/mma.cuh describes them.
#pragma once

#include <functional>

#include "tile/layout.h"

namespace warpweld::tile {

// One mma.sync, and one warp's part of a wgmma. Each takes `step_bytes` from every row of its left operand.
inline constexpr int warp_rows = 16, least_columns = 8, step_bytes = 32;
inline constexpr int warpgroup_warps = 4;

// m x k by k x n.
struct ProductSizes {
  std::int64_t m, n, k;
};

// Given the rows that the warps so far cover and the columns that each has, whether the next ones go below
// them rather than beside them.
using GoesDown = std::function<bool(std::int64_t rows, std::int64_t columns)>;

// Warps that lie below each other take turns at bands of `warp_rows`.
Layout accumulator_layout(int threads, const ProductSizes& sizes, const GoesDown& goes_down);
int columns_per_warp(const Layout& accumulator);
int bands_per_warp(const Layout& accumulator);

// The same rows, each with the whole depth.
Layout left_operand_layout(const Layout& accumulator, std::int64_t depth);

}  // namespace warpweld::tile
