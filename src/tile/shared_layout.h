// Where the elements of a tile lie in shared memory.
#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "tile/layout.h"

namespace warpweld::tile {

inline constexpr int swizzle_rows = 8;              // After which a swizzle's pattern repeats.
inline constexpr std::int64_t box_alignment = 128;  // Of what TMA moves at once.

// A shared buffer is a series of stages, a stage a series of matrices, its last two axes, and a matrix a
// series of panels, each of which holds some columns of every row. device/shared_tile.cuh describes the
// swizzle.
struct SharedLayout {
  std::int64_t rows = 1, columns = 1, panel_columns = 1;
  int swizzle_bytes = 0;
  std::int64_t panel_elements = 0, stage_elements = 0;
  std::int64_t start = 0, bytes = 0;

  std::int64_t panels() const { return columns / panel_columns; }
};

// In bytes, or 0 if a tile of this shape can have none.
int widest_swizzle(const Shape& shape, DType dtype);

// The sides of a box that moves part of a tile without a swizzle, or 0 if there is none.
std::int64_t box_columns(std::int64_t columns, DType dtype);
std::int64_t box_rows(std::int64_t rows);

}  // namespace warpweld::tile
