// How a copy between an argument and a shared tile can be made without passing through registers.
#pragma once

#include "tile/indices.h"
#include "tile/regions.h"

namespace warpweld::tile {

inline constexpr std::int64_t greatest_box_side = 256;
inline constexpr std::int64_t greatest_coordinate =
    (std::int64_t{1} << 31) - 1024;                 // Outside every mapped tensor.
inline constexpr std::int64_t box_alignment = 128;  // In shared memory.

enum class Route : std::uint8_t {
  Registers,  // No better way.
  Vectors,    // cp.async, which only loads.
  Bulk,       // One run of bytes that lies inside the argument.
  Boxes,      // A tensor map.
};

struct Transfer {
  Route route = Route::Registers;
  Box argument = {}, tile = {};
  int lanes = 0;  // Elements that one cp.async moves.

  bool by_engine() const { return route >= Route::Bulk; }
};

Transfer plan_transfer(const Draft& draft, Indices& indices, const statement::Copy& copy,
                       const Location& location);

// The widest swizzle that a shared buffer can have, or 0.
int widest_swizzle(const Draft& draft, BufferId tile);

// The sides of a box that moves part of a tile without a swizzle, or 0 if there is none.
std::int64_t box_columns(std::int64_t columns, DType dtype);
std::int64_t box_rows(std::int64_t rows);

// The most elements, up to `most`, for which accesses along an axis from `indices` on are aligned.
int aligned_lanes(const Draft& draft, BufferId buffer, std::span<const Expr> indices, int axis, int most);

}  // namespace warpweld::tile
