// Carries layouts between a loop and the fragments that it accesses.
#pragma once

#include <optional>

#include "tile/indices.h"

namespace warpweld::tile {

// An access to a fragment from inside a Parallel.
struct Touch {
  BufferId fragment;
  std::vector<Expr> indices;
  bool writes;

  bool operator==(const Touch&) const = default;
};

using Counters = std::span<const VariableId>;

// The digits of a loop that would run each iteration where the element that it touches lies. Counters that
// the access does not step along get none.
Layout pull_back(const Layout& fragment, const Touch& touch, Counters counters, const Shape& extents);

// The layout of a fragment whose elements would lie where the loop touches them.
std::optional<Layout> push_forward(const Layout& loop, Counters counters, const Touch& touch,
                                   const Shape& shape);

// Whether every thread holds what it reads, and all that hold an element write it.
bool fits(const Layout& loop, Counters counters, const Touch& touch, const Layout& fragment);

}  // namespace warpweld::tile
