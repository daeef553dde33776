// Finds the accesses of a loop's body that neighbouring iterations can make together, before or after the
// rest.
#pragma once

#include "tile/indices.h"

namespace warpweld::tile {

inline constexpr int most_lanes = 16;

struct Run {
  BufferId buffer;
  std::vector<Expr> indices;
  const statement::Store* store;  // Null for a load.
  int width = 1;                  // Iterations to an access.
  int axis = no_axis;             // Of the buffer, if the counter steps along one.
};

// For groups of `lanes` iterations that start on a multiple of that. Stores are listed in their order.
std::vector<Run> find_runs(const Draft& draft, Indices& indices, const Block& body, VariableId counter,
                           int lanes);

// How a loop is best dealt to threads if no fragment has a say.
struct Grain {
  int axis = no_axis;  // The counter along which memory is contiguous.
  int lanes = 1;       // How many neighbours along it a thread takes.
  int traffic = 0;     // How much it matters.
};
Grain grain_of(const Draft& draft, Indices& indices, const statement::Parallel& loop);

}  // namespace warpweld::tile
