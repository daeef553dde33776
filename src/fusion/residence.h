// Which values are stored, and which are computed again wherever they are used.
#pragma once

#include <optional>
#include <vector>

#include "base/facts.h"
#include "graph/graph.h"

namespace warpweld {

// Of a concatenation, or of what is padded at its end.
struct Pieces {
  int axis;
  std::vector<Expr> boundaries;  // From 0 to the extent.

  Shape shape_of(std::size_t piece, Shape whole) const;
};

struct Residence {
  bool is_stored = false;        // Users load it. Merging may later keep it in registers after all.
  std::optional<NodeId> home;    // The Store node whose buffer holds it; else it has one of its own.
  std::optional<Pieces> pieces;  // If each is best written by a loop of its own.
};

// By node. Sizes only guide the choice, so no guard is recorded.
std::vector<Residence> choose_residences(const Graph& graph, const Facts& facts);

}  // namespace warpweld
