// How a copy between an argument and a shared tile can be made without passing through registers.
#pragma once

#include "tile/indices.h"
#include "tile/regions.h"

namespace warpweld::tile {

// A coordinate that lies outside every tensor that has a map.
inline constexpr std::int64_t greatest_coordinate = (std::int64_t{1} << 31) - 1024;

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

  bool by_tma() const { return route == Route::Bulk || route == Route::Boxes; }
};

Transfer plan_transfer(const Draft& draft, Indices& indices, const statement::Copy& copy);

}  // namespace warpweld::tile
